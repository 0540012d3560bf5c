// A short way to write attention cases: a shape, and a list of changes to it.
#pragma once

#include <functional>

#include "support/sdpa_cases.hpp"

namespace fusium::test::changes {

using enum DType;
using enum Pattern;
using enum Arrangement;
using Change = std::function<void(SdpaCase&)>;

constexpr MaskType kBoolean = MaskType::boolean;
constexpr MaskType kF32 = MaskType::f32;
constexpr MaskType kLikeQ = MaskType::like_q;

struct Shape {
  i64 batch;
  i64 heads;
  i64 kv_heads;
  i64 q_len;
  i64 kv_len;
  i64 head_dim = 64;
  i64 v_dim = head_dim;
};

inline SdpaCase make(const std::string& name, DType dtype, const Shape& s, std::initializer_list<Change> changes) {
  SdpaCase c{.name = name,
             .batch = s.batch,
             .heads = s.heads,
             .kv_heads = s.kv_heads,
             .q_len = s.q_len,
             .kv_len = s.kv_len,
             .head_dim = s.head_dim,
             .v_dim = s.v_dim,
             .dtype = dtype};
  for (const Change& change : changes) change(c);
  return c;
}

template <class Field, class Value>
Change set(Field SdpaCase::* field, const Value& value) {
  return [=](SdpaCase& c) { c.*field = value; };
}

template <class Field, class Value>
Change set(Field SdpaOptions::* field, const Value& value) {
  return [=](SdpaCase& c) { c.options.*field = value; };
}

inline Change both(const Change& first, const Change& second) {
  return [=](SdpaCase& c) {
    first(c);
    second(c);
  };
}

inline const Change kTopLeft = set(&SdpaOptions::causal, Causal::top_left);
inline const Change kBottomRight = set(&SdpaOptions::causal, Causal::bottom_right);
inline const Change kInverted = set(&SdpaOptions::invert_scale, true);
inline const Change kVInK = set(&SdpaCase::v_in_k, true);
inline const Change kDeviceSeed = set(&SdpaCase::device_seed, true);
inline const Change kLseRest = set(&SdpaCase::lse_rest, true);
inline const Change kNoLse = set(&SdpaCase::lse, false);

inline Change laid_out(Arrangement arrangement) { return set(&SdpaCase::arrangement, arrangement); }
inline Change data(Data data) { return set(&SdpaCase::data, data); }
inline Change mask(const MaskCase& mask) { return set(&SdpaCase::mask, mask); }
inline Change band(std::optional<i64> left, std::optional<i64> right = {}) {
  return set(&SdpaOptions::window, Window{.left = left, .right = right});
}
inline Change scale(double scale) { return set(&SdpaOptions::scale, scale); }
inline Change device_scale(double value, DType dtype = f32) {
  return both(scale(value), set(&SdpaCase::device_scale, dtype));
}
inline Change softcap(double cap) { return set(&SdpaOptions::softcap, cap); }
inline Change dropout(double p) {
  return both(set(&SdpaOptions::dropout, p), [](SdpaCase& c) { c.options.seed = c.options.offset = 41; });
}
inline Change alibi(const PerHeadCase& slopes = {}) { return set(&SdpaCase::alibi, slopes); }
inline Change sinks(const PerHeadCase& sinks = {}) { return set(&SdpaCase::sinks, sinks); }
inline Change q_lengths(const std::vector<i64>& values, DType dtype = s32) {
  return set(&SdpaCase::queries, ExtentsCase{.values = values, .dtype = dtype});
}
inline Change kv_lengths(const std::vector<i64>& values, DType dtype = s32) {
  return set(&SdpaCase::keys, ExtentsCase{.values = values, .dtype = dtype});
}
inline Change q_offsets(const std::vector<i64>& values, DType dtype = s32) {
  return set(&SdpaCase::queries, ExtentsCase{.values = values, .packed = true, .dtype = dtype});
}
inline Change kv_offsets(const std::vector<i64>& values, DType dtype = s32) {
  return set(&SdpaCase::keys, ExtentsCase{.values = values, .packed = true, .dtype = dtype});
}
inline Change offsets(const std::vector<i64>& values) { return both(q_offsets(values), kv_offsets(values)); }
inline Change pages(const PagesCase& pages) { return set(&SdpaCase::pages, pages); }
inline Change k_as(const QuantizationCase& quantization) { return set(&SdpaCase::k_quantization, quantization); }
inline Change v_as(const QuantizationCase& quantization) { return set(&SdpaCase::v_quantization, quantization); }
inline Change kv_as(const QuantizationCase& quantization) { return both(k_as(quantization), v_as(quantization)); }

}  // namespace fusium::test::changes
