#pragma once

#define FUSIUM_API __attribute__((visibility("default")))
