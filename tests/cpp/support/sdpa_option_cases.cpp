// Each combination of type, head size and options costs the GPU a compilation, so each case comes in one type. A case
// is a shape and a list of changes to it.
#include <functional>

#include "support/sdpa_cases.hpp"

namespace fusium::test {
namespace {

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

SdpaCase make(const std::string& name, DType dtype, const Shape& s, std::initializer_list<Change> changes) {
  SdpaCase c{.name = "opt_" + name,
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

Change both(const Change& first, const Change& second) {
  return [=](SdpaCase& c) {
    first(c);
    second(c);
  };
}

const Change kTopLeft = set(&SdpaOptions::causal, Causal::top_left);
const Change kBottomRight = set(&SdpaOptions::causal, Causal::bottom_right);
const Change kInverted = set(&SdpaOptions::invert_scale, true);
const Change kVInK = set(&SdpaCase::v_in_k, true);
const Change kNoLse = set(&SdpaCase::lse, false);

Change laid_out(Arrangement arrangement) { return set(&SdpaCase::arrangement, arrangement); }
Change data(Data data) { return set(&SdpaCase::data, data); }
Change mask(const MaskCase& mask) { return set(&SdpaCase::mask, mask); }
Change band(std::optional<i64> left, std::optional<i64> right = {}) {
  return set(&SdpaOptions::window, Window{.left = left, .right = right});
}
Change scale(double scale) { return set(&SdpaOptions::scale, scale); }
Change device_scale(double value, DType dtype = f32) { return both(scale(value), set(&SdpaCase::device_scale, dtype)); }
Change softcap(double cap) { return set(&SdpaOptions::softcap, cap); }
Change alibi(const PerHeadCase& slopes = {}) { return set(&SdpaCase::alibi, slopes); }
Change sinks(const PerHeadCase& sinks = {}) { return set(&SdpaCase::sinks, sinks); }
Change q_lengths(const std::vector<i64>& values, DType dtype = s32) {
  return set(&SdpaCase::queries, ExtentsCase{.values = values, .dtype = dtype});
}
Change kv_lengths(const std::vector<i64>& values, DType dtype = s32) {
  return set(&SdpaCase::keys, ExtentsCase{.values = values, .dtype = dtype});
}
Change q_offsets(const std::vector<i64>& values, DType dtype = s32) {
  return set(&SdpaCase::queries, ExtentsCase{.values = values, .packed = true, .dtype = dtype});
}
Change kv_offsets(const std::vector<i64>& values, DType dtype = s32) {
  return set(&SdpaCase::keys, ExtentsCase{.values = values, .packed = true, .dtype = dtype});
}
Change offsets(const std::vector<i64>& values) { return both(q_offsets(values), kv_offsets(values)); }
Change pages(const PagesCase& pages) { return set(&SdpaCase::pages, pages); }
Change k_as(const QuantizationCase& quantization) { return set(&SdpaCase::k_quantization, quantization); }
Change v_as(const QuantizationCase& quantization) { return set(&SdpaCase::v_quantization, quantization); }
Change kv_as(const QuantizationCase& quantization) { return both(k_as(quantization), v_as(quantization)); }

/// `count` short lengths, of which one in the middle is `longest` instead.
std::vector<i64> one_long(i64 count, i64 longest) {
  std::vector<i64> lengths(count);
  for (i64 i = 0; i < count; ++i) lengths[i] = i == count / 2 ? longest : i * 7 % 23;
  return lengths;
}

std::vector<i64> cumulative(const std::vector<i64>& lengths) {
  std::vector<i64> sums{0};
  for (const i64 length : lengths) sums.push_back(sums.back() + length);
  return sums;
}

std::vector<SdpaCase> masks() {
  using enum Shown;
  return {
      make("mask_padding", bf16, {3, 2, 2, 70, 400}, {mask({padding, kBoolean, "bk"})}),
      make("mask_left_padding", f16, {2, 2, 1, 300, 300}, {mask({left_padding, kLikeQ, "bk"}), kTopLeft}),
      make("mask_documents", bf16, {2, 2, 2, 450, 450}, {mask({documents, kBoolean, "bqk"}), laid_out(bshd)}),
      make("mask_window", f32, {1, 2, 2, 300, 500}, {mask({window, kF32})}),
      make("mask_blocks", bf16, {1, 2, 2, 270, 900, 128}, {mask({blocks})}),
      make("mask_blocks_by_head", f16, {1, 4, 2, 140, 700}, {mask({blocks, kF32, "hqk", bias})}),
      make("mask_wide_granules", bf16, {1, 1, 1, 40, 9000}, {mask({blocks})}),
      make("mask_random", f16, {2, 2, 1, 140, 270}, {mask({scattered, kBoolean, "bhqk"})}),
      make("mask_random_causal", f32, {1, 2, 2, 200, 300}, {mask({scattered}), kBottomRight}),
      make("mask_random_keys", bf16, {1, 4, 1, 70, 300}, {mask({scattered, kBoolean, "hk"}), scale(-0.2)}),
      make("mask_random_rows", bf16, {2, 2, 2, 140, 200}, {mask({scattered, kBoolean, "bq"})}),
      make("mask_bias", bf16, {2, 2, 2, 140, 270}, {mask({all, kLikeQ, "hqk", bias})}),
      make("mask_bias_zero_scale", f32, {1, 2, 2, 140, 270}, {mask({scattered, kF32, "qk", bias}), scale(0)}),
      make("mask_bias_of_heads", f16, {2, 2, 1, 70, 140}, {mask({all, kLikeQ, "bh", bias})}),
      make("mask_keyless_rows", bf16, {1, 2, 2, 300, 300}, {mask({corner})}),
      make("mask_nan_head", f16, {1, 2, 2, 70, 300}, {mask({window, kLikeQ}), data(Data::nan_head)}),
      make("mask_lowest_rows", f32, {1, 2, 2, 140, 270}, {mask({corner, kF32, "qk", zero, true})}),
      make("mask_lowest_tiles", bf16, {1, 2, 2, 270, 700}, {mask({blocks, kLikeQ, "qk", bias, true})}),
      make("mask_lowest_documents", f16, {1, 2, 2, 300, 300}, {mask({documents, kLikeQ, "qk", zero, true})}),
      make("mask_lowest_causal", bf16, {2, 1, 1, 400, 400}, {mask({left_padding, kLikeQ, "bk", zero, true}), kTopLeft}),
      make("mask_lowest_f16_rows", f16, {1, 2, 2, 40, 200}, {mask({corner, kLikeQ, "qk", zero, true})}),
      make("mask_lowest_in_window", f16, {1, 2, 2, 400, 400}, {mask({blocks, kF32, "k", zero, true}), band(20, 20)}),
      make("mask_nearly_lowest", bf16, {1, 2, 2, 70, 300}, {mask({window, kLikeQ, "qk", nearly_lowest, true})}),
      make("mask_misaligned", f16, {1, 2, 2, 140, 361}, {mask({scattered, kLikeQ, "hqk", bias, false, misaligned})}),
      make("mask_misaligned_bytes", bf16, {1, 2, 2, 140, 361},
           {mask({scattered, kBoolean, "qk", zero, false, misaligned})}),
      make("mask_transposed", f16, {1, 2, 2, 150, 270}, {mask({documents, kF32, "qk", bias, false, transposed})}),
      make("mask_decode_padding", bf16, {3, 8, 2, 1, 3000, 128}, {mask({padding, kBoolean, "bk"})}),
      make("mask_decode_blocks", f16, {1, 4, 1, 3, 4500}, {mask({blocks, kLikeQ, "hk", bias}), kBottomRight}),
      make("mask_decode_random", f32, {2, 2, 2, 2, 2001},
           {mask({scattered, kBoolean, "bhqk", zero, false, every_other})}),
      make("mask_decode_lowest", bf16, {2, 4, 1, 2, 2500}, {mask({scattered, kLikeQ, "bhq", zero, true})}),
  };
}

std::vector<SdpaCase> bands_and_scores() {
  return {
      make("window_both_sides", bf16, {1, 2, 2, 500, 450}, {band(130, 40)}),
      make("window_right_only", f16, {1, 2, 1, 140, 400}, {band({}, 70)}),
      make("window_top_left", f32, {1, 2, 1, 600, 400}, {band(100), kTopLeft}),
      make("window_bottom_right", bf16, {1, 4, 2, 150, 900, 128}, {band(200, 5), kBottomRight}),
      make("window_of_one", f16, {1, 2, 2, 200, 200}, {band(0, 0)}),
      make("window_decode", bf16, {2, 8, 2, 3, 4000, 128}, {band(1500), kBottomRight}),
      make("softcap", bf16, {1, 2, 2, 200, 300, 128}, {softcap(5), kBottomRight}),
      make("softcap_wide", f32, {1, 2, 2, 140, 270}, {softcap(50), scale(-0.125)}),
      make("softcap_masked", f16, {1, 2, 2, 140, 270}, {softcap(30), mask({window, kLikeQ, "qk", Shown::bias})}),
      make("softcap_decode", f16, {1, 8, 2, 1, 3000}, {softcap(4)}),
      make("alibi", f16, {2, 3, 3, 140, 270}, {alibi({f32, true})}),
      make("alibi_causal", f32, {1, 4, 2, 140, 400}, {alibi(), kBottomRight}),
      make("alibi_decode", bf16, {2, 8, 2, 2, 2500}, {alibi({bf16}), kBottomRight}),
      make("sinks", bf16, {1, 8, 2, 200, 200}, {sinks({bf16}), kTopLeft, kNoLse}),
      make("sinks_keyless_rows", f32, {2, 5, 5, 200, 70}, {sinks({f32, true}), kBottomRight}),
      make("sinks_split_keys", f16, {1, 1, 1, 40, 4000}, {sinks()}),
      make("sinks_decode", f16, {3, 8, 1, 1, 3000}, {sinks({f16}), kv_lengths({3000, 0, 5})}),
      make("device_scale_negative", bf16, {1, 2, 2, 200, 200}, {device_scale(-0.25, bf16), kTopLeft}),
      make("device_scale_inverted", f32, {1, 2, 2, 70, 200}, {device_scale(6), kInverted}),
      make("device_scale_zero", f16, {1, 2, 2, 200, 200}, {device_scale(0, f64), kTopLeft}),
      make("device_scale_decode", f16, {1, 4, 1, 2, 2500}, {device_scale(-8, f16), kInverted, kBottomRight}),
  };
}

std::vector<SdpaCase> sequences() {
  constexpr i64 kHuge = i64{1} << 40;
  const std::vector<i64> ragged = cumulative(one_long(40, 400));
  return {
      make("kv_lengths", bf16, {4, 2, 2, 70, 400}, {kv_lengths({400, 0, 129, 33})}),
      make("q_lengths", f16, {3, 2, 1, 300, 140}, {q_lengths({1, 0, 257}, s64)}),
      make("lengths_bottom_right", f32, {3, 2, 1, 200, 400},
           {q_lengths({200, 70, 131}), kv_lengths({333, 40, 400}, s64), kBottomRight}),
      make("lengths_out_of_range", bf16, {4, 2, 2, 140, 200},
           {q_lengths({kHuge, 70, -kHuge, 141}, s64), kv_lengths({150, -1, 20, 1 << 30}), kTopLeft}),
      make("lengths_masked", f16, {2, 2, 2, 140, 400},
           {kv_lengths({390, 150}), mask({left_padding, kF32, "bk", Shown::zero, true}), laid_out(transposed)}),
      make("lengths_decode", bf16, {4, 8, 2, 1, 128, 128}, {kv_lengths({32, 48, 0, 127})}),
      make("lengths_decode_rows", f32, {3, 4, 2, 4, 1500},
           {q_lengths({4, 0, 2}), kv_lengths({1301, 700, 1}), kBottomRight}),
      make("lengths_long_positive_sum", f32, {1, 1, 1, 1, 80000},
           {kv_lengths({79999}), data(Data::positive), kBottomRight}),
      make("lengths_heads_side_by_side", f16, {2, 12, 6, 2, 700}, {kv_lengths({699, 101}), laid_out(bshd)}),
      make("lengths_one_long", f16, {17, 4, 1, 1, 3000}, {kv_lengths(one_long(17, 2999), s64)}),
      make("packed", bf16, {6, 2, 2, 600, 600}, {offsets({3, 3, 300, 301, 440, 440, 571}), kTopLeft, laid_out(bshd)}),
      make("packed_one_long", f16, {40, 2, 1, ragged.back(), ragged.back()}, {offsets(ragged), kTopLeft}),
      make("packed_cross", f32, {4, 4, 2, 300, 700},
           {q_offsets({0, 140, 141, 200, 290}, s64), kv_offsets({9, 309, 650, 650, 690}), kBottomRight, alibi()}),
      make("packed_out_of_range", bf16, {3, 2, 2, 200, 300},
           {q_offsets({-kHuge, 70, 150, kHuge}, s64), kv_offsets({-5, 200, 100, 1 << 30})}),
      make("packed_one_sequence", f16, {1, 2, 2, 200, 200}, {offsets({20, 170}), band(50, 10), sinks()}),
      make("packed_masked", bf16, {3, 2, 1, 300, 300}, {offsets({0, 77, 250, 300}), mask({scattered})}),
      make("packed_queries", f16, {3, 4, 2, 200, 300, 128},
           {q_offsets({0, 1, 150, 190}), kv_lengths({300, 170, 64}), kBottomRight}),
      make("packed_keys_decode", bf16, {3, 4, 1, 1, 3000}, {kv_offsets({1, 2100, 2100, 2990}, s64)}),
      make("packed_decode", f16, {4, 2, 1, 7, 2048},
           {q_offsets({1, 2, 2, 5, 6}), kv_lengths({2000, 9, 700, 1}), pages({16}), kBottomRight}),
      make("packed_paged", bf16, {4, 4, 1, 150, 512, 128},
           {q_offsets({0, 1, 131, 132, 150}), kv_lengths({500, 200, 17, 300}), pages({16}), kBottomRight}),
      make("pages_of_1", f16, {2, 2, 1, 70, 300}, {pages({1}), kv_lengths({299, 100})}),
      make("pages_of_4", f32, {2, 2, 2, 70, 300}, {pages({4, s64}), kv_lengths({131, 298}), kBottomRight}),
      make("pages_of_64", bf16, {2, 2, 2, 140, 448}, {pages({64, s32, true}), kv_lengths({448, 130}), laid_out(bshd)}),
      make("pages_of_256", f16, {2, 2, 1, 70, 768, 128}, {pages({256}), kv_lengths({700, 256}), kBottomRight}),
      make("pages_without_lengths", bf16, {2, 2, 2, 70, 288}, {pages({16}), laid_out(misaligned)}),
      make("pages_of_1_decode", bf16, {2, 4, 1, 1, 1500}, {pages({1, s64, true}), kv_lengths({1500, 77})}),
      make("pages_of_16_decode", bf16, {3, 8, 2, 1, 2048, 128},
           {pages({16}), kv_lengths({2041, 0, 530}), laid_out(bshd)}),
      make("pages_of_256_decode", f32, {2, 2, 1, 3, 2048}, {pages({256}), kv_lengths({1900, 257}), kBottomRight}),
  };
}

std::vector<SdpaCase> quantized() {
  const Shape decode{2, 8, 2, 1, 1100, 128};
  const Shape prefill{1, 4, 2, 100, 300};
  return {
      make("s8_by_token_decode", bf16, decode, {kv_as({s8})}),
      make("u8_by_group_decode", f16, decode, {kv_as({u8, f16, u8, "bhl", 32}), laid_out(bshd)}),
      make("u4_by_group_decode", bf16, decode, {kv_as({u4, bf16, u4, "bhl", 32}), kv_lengths({1100, 333})}),
      make("s4_by_head_decode", f32, {1, 2, 2, 3, 1500}, {kv_as({s4, f32, {}, "h"}), kBottomRight}),
      make("k_by_channel_decode", f16, {1, 4, 2, 2, 1500}, {k_as({u4, f16, u8, "bh", 1}), v_as({u4, f16, s8})}),
      make("v_by_channel_decode", bf16, {1, 4, 2, 1, 1500}, {v_as({s8, f32, s32, "h", 1})}),
      make("k_by_tensor_decode", f16, {1, 16, 1, 1, 1500}, {k_as({s8, f32, s4, ""})}),
      make("quantized_misaligned_decode", bf16, {1, 4, 2, 1, 700, 72},
           {k_as({s4, f16, s4, "bhl", 24}), v_as({u8, bf16, s32, "bhl", 9}), laid_out(misaligned)}),
      make("s8_by_token", f16, prefill, {kv_as({s8, f32}), kBottomRight}),
      make("u8_by_tensor", f32, prefill, {kv_as({u8, f32, s32, ""})}),
      make("u4_by_group", bf16, {1, 4, 2, 100, 300, 128}, {kv_as({u4, f16, u4, "bhl", 32}), kBottomRight}),
      make("k_by_group", f16, prefill, {k_as({s4, bf16, s8, "bhl", 16}), laid_out(bshd)}),
      make("v_by_channel", bf16, prefill, {v_as({u8, bf16, u8, "h", 1})}),
      // So many rows read each key that a GPU unpacks them first.
      make("long_prefill_u4", bf16, {2, 8, 1, 130, 200}, {kv_as({u4, bf16, u4, "bhl", 32}), kv_lengths({200, 77})}),
      make("long_prefill_k_misaligned", f16, {1, 16, 2, 130, 90, 40}, {k_as({s8}), kBottomRight}),
      make("long_prefill_paged", f32, {2, 8, 1, 130, 128}, {v_as({u8, f32, u8}), pages({4}), kv_lengths({128, 61})}),
      make("quantized_transposed", bf16, prefill, {kv_as({s8, f16, s4, "l", 8}), laid_out(transposed)}),
      make("quantized_misaligned", f16, {2, 2, 2, 70, 200, 40},
           {k_as({u8, f16, u4}), v_as({u4, f32, {}, "bhl", 10}), kv_lengths({200, 131}), laid_out(misaligned)}),
  };
}

std::vector<SdpaCase> wide_heads() {
  return {
      make("head_320", bf16, {1, 1, 1, 140, 200, 320}, {kBottomRight}),
      make("head_512", f16, {1, 1, 1, 130, 200, 512}, {kBottomRight}),
      make("head_512", f32, {1, 1, 1, 70, 140, 512}, {}),
      make("head_576_512", bf16, {1, 2, 1, 40, 200, 576, 512}, {kBottomRight}),
      make("head_576_512_v_in_k", bf16, {1, 16, 1, 5, 270, 576, 512}, {kVInK, kBottomRight}),
      make("head_576", f16, {1, 1, 1, 70, 200, 576}, {mask({window})}),
      make("head_300_40", f16, {1, 2, 2, 70, 200, 300, 40}, {}),
      make("head_128_64_v_in_k", f16, {1, 2, 1, 100, 270, 128, 64}, {kVInK}),
      make("head_320_decode", f16, {1, 4, 2, 1, 1100, 320}, {}),
      make("head_576_512_decode", f16, {1, 8, 1, 1, 700, 576, 512}, {}),
      make("head_576_512_v_in_k_decode", bf16, {2, 16, 1, 1, 640, 576, 512},
           {kVInK, pages({64}), kv_lengths({600, 70})}),
      make("head_576_decode", f32, {1, 2, 1, 2, 700, 576}, {kBottomRight}),
      make("head_300_40_v_in_k_decode", bf16, {1, 4, 1, 1, 1100, 300, 40}, {kVInK}),
  };
}

std::vector<SdpaCase> combinations() {
  const Change u4_cache = both(kv_as({u4, f16, u4, "bhl", 32}), pages({16}));
  const Change all_scores = both(both(softcap(20), alibi()), both(sinks(), device_scale(-0.125)));
  return {
      make("paged_u4_window_sinks_decode", bf16, {3, 16, 2, 1, 2048},
           {u4_cache, kv_lengths({2047, 100, 1200}), band(700), kBottomRight, sinks()}),
      make("paged_u4_window_sinks", f16, {2, 8, 2, 50, 512},
           {u4_cache, kv_lengths({500, 70}), band(150), kBottomRight, sinks()}),
      make("everything", bf16, {3, 4, 2, 200, 400},
           {u4_cache, q_offsets({2, 140, 141, 195}), kv_lengths({390, 200, 54}), band(250), kBottomRight, all_scores,
            mask({scattered, kF32, "hqk", Shown::bias})}),
      make("everything_decode", f32, {2, 4, 2, 2, 1600},
           {k_as({s8}), pages({4}), q_lengths({2, 1}), kv_lengths({1555, 600}), band(1200), kBottomRight, all_scores,
            mask({blocks, kBoolean, "bhk"})}),
  };
}

}  // namespace

std::vector<SdpaCase> sdpa_option_cases() {
  std::vector<SdpaCase> cases;
  for (const auto& family : {masks(), bands_and_scores(), sequences(), quantized(), wide_heads(), combinations()})
    cases.insert(cases.end(), family.begin(), family.end());
  return cases;
}

}  // namespace fusium::test
