// The one header that programs include.
#pragma once

#include <fusium/constant.hpp>
#include <fusium/device.hpp>
#include <fusium/error.hpp>
#include <fusium/graph.hpp>
#include <fusium/options.hpp>
#include <fusium/plan.hpp>
#include <fusium/tensor.hpp>
