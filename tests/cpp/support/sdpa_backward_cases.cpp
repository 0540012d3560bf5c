// Each combination of type, head size and options costs the GPU several compilations, so each case comes in one type,
// and most share a head size.
#include "support/sdpa_changes.hpp"

namespace fusium::test {
namespace {

using namespace changes;

Change backward(const BackwardCase& backward) { return set(&SdpaCase::backward, backward); }
Change only(std::string_view wanted) { return backward({.wanted = wanted}); }
Change deterministic() { return set(&SdpaOptions::deterministic, true); }
Change no_rest() { return set(&SdpaCase::lse_rest, false); }

SdpaCase train(const std::string& name, DType dtype, const Shape& shape, std::initializer_list<Change> changes = {}) {
  SdpaCase c = make(name, dtype, shape, {backward({}), kLseRest});
  for (const Change& change : changes) change(c);
  return c;
}

std::vector<SdpaCase> shapes() {
  return {
      train("plain", bf16, {2, 2, 2, 197, 333}, {laid_out(bshd), no_rest()}),
      train("plain_f32", f32, {1, 3, 3, 197, 333}),
      train("short", bf16, {5, 3, 3, 49, 49}),
      train("one_query", bf16, {2, 4, 2, 1, 700}),
      train("top_left", bf16, {1, 2, 2, 401, 401, 128}, {kTopLeft, laid_out(packed)}),
      train("top_left_more_keys", f16, {1, 2, 2, 100, 400}, {kTopLeft}),
      train("bottom_right", f32, {1, 2, 2, 200, 450}, {kBottomRight, backward({.d_lse = true})}),
      train("rows_without_keys", f16, {1, 2, 2, 400, 140}, {kBottomRight, backward({.d_lse = true})}),
      train("grouped", bf16, {2, 6, 2, 200, 200, 128}, {kTopLeft, laid_out(bshd)}),
      train("one_kv_head", f32, {1, 7, 1, 150, 400}, {kBottomRight}),
      train("deterministic", bf16, {1, 4, 2, 300, 520}, {kBottomRight, deterministic()}),
      train("deterministic_one_head", f32, {1, 1, 1, 800, 800}, {kTopLeft, deterministic()}),
      train("many_pieces", bf16, {5, 8, 8, 520, 520}, {kTopLeft}),
      train("head_80_128", bf16, {1, 2, 1, 200, 450, 80, 128}, {kBottomRight}),
      train("head_48_96", bf16, {1, 2, 2, 140, 400, 48, 96}),
      train("head_8", f16, {1, 2, 2, 140, 400, 8}),
      train("few_keys", bf16, {2, 2, 1, 330, 50, 128}),
      train("head_192_128", bf16, {1, 2, 2, 140, 270, 192, 128}, {kBottomRight}),
      train("head_77_51", f16, {1, 2, 1, 140, 270, 77, 51}, {laid_out(misaligned)}),
      train("head_20_40", f32, {1, 2, 2, 140, 200, 20, 40}, {laid_out(every_other)}),
      train("head_256", bf16, {1, 2, 1, 140, 200, 256}, {kTopLeft}),
      train("head_256_one_kv_head", bf16, {1, 6, 1, 330, 330, 256}, {kTopLeft, deterministic()}),
      train("head_136_200", f16, {1, 2, 2, 140, 200, 136, 200}, {only("kv")}),
      train("many_queries", bf16, {2, 2, 2, 1500, 77}),
      train("many_keys", bf16, {1, 2, 2, 60, 1500}),
      train("head_576_512", bf16, {1, 2, 1, 70, 140, 576, 512}, {kVInK, kBottomRight}),
      train("head_576_512_f32", f32, {1, 1, 1, 70, 140, 576, 512}),
      train("transposed", bf16, {1, 2, 2, 140, 200}, {laid_out(transposed)}),
      train("expanded", bf16, {2, 4, 2, 70, 140}, {laid_out(expanded)}),
      train("d_o_of_a_sum", bf16, {1, 2, 2, 140, 200}, {backward({.d_o = expanded})}),
      train("d_o_transposed", f32, {1, 2, 2, 140, 200}, {backward({.d_o = transposed})}),
      train("f32_output", bf16, {1, 2, 2, 140, 200}, {set(&SdpaCase::f32_output, true)}),
      train("only_dq", bf16, {1, 2, 2, 140, 270}, {only("q")}),
      train("only_dk", bf16, {1, 2, 2, 140, 270}, {only("k")}),
      train("only_dv", f32, {1, 2, 1, 140, 270}, {only("v")}),
      train("no_batch", bf16, {0, 2, 2, 70, 70}, {mask({all, kLikeQ, "qk", Shown::bias})}),
      train("no_queries", bf16, {2, 2, 2, 0, 70}, {sinks()}),
      train("no_keys", bf16, {1, 2, 2, 70, 0}, {sinks(), backward({.d_lse = true})}),
      train("no_v_dim", f32, {1, 2, 2, 70, 70, 64, 0}, {backward({.d_lse = true})}),
  };
}

std::vector<SdpaCase> masks() {
  using enum Shown;
  return {
      train("mask_padding", bf16, {3, 2, 2, 70, 400}, {mask({padding, kBoolean, "bk"})}),
      train("mask_documents", bf16, {2, 2, 1, 450, 450}, {mask({documents, kBoolean, "bqk"})}),
      train("mask_keyless_rows", bf16, {1, 2, 2, 200, 200}, {mask({corner})}),
      train("mask_random", f32, {2, 2, 1, 140, 270}, {mask({scattered, kBoolean, "bhqk"}), scale(-0.2)}),
      train("bias", bf16, {3, 2, 2, 140, 270}, {mask({all, kLikeQ, "hqk", bias})}),
      train("bias_blocks", f32, {2, 2, 1, 270, 530}, {mask({blocks, kF32, "qk", bias})}),
      train("bias_whole", bf16, {2, 2, 1, 140, 200}, {mask({scattered, kLikeQ, "bhqk", bias}), kBottomRight}),
      train("bias_of_keys", f32, {2, 2, 2, 140, 270}, {mask({padding, kF32, "bk", bias}), deterministic()}),
      train("bias_of_rows", f32, {2, 2, 2, 140, 200}, {mask({all, kF32, "hq", bias}), backward({.d_lse = true})}),
      train("only_d_mask", bf16, {4, 2, 2, 49, 49}, {mask({all, kLikeQ, "hqk", bias}), only("m"), deterministic()}),
      train("small_bias", bf16, {37, 2, 2, 49, 56}, {mask({all, kLikeQ, "hqk", bias})}),
      train("aligned_bias", bf16, {2, 2, 1, 200, 392}, {mask({blocks, kLikeQ, "hqk", bias})}),
      train("wide_bias", bf16, {2, 2, 2, 200, 200, 256}, {mask({all, kLikeQ, "hqk", bias})}),
      train("deterministic_bias", bf16, {9, 2, 2, 140, 270}, {mask({all, kLikeQ, "hqk", bias}), deterministic()}),
      train("lowest_rows", f32, {1, 2, 2, 140, 270}, {mask({corner, kF32, "qk", zero, true})}),
      train("lowest_causal", bf16, {2, 1, 1, 400, 400}, {mask({left_padding, kLikeQ, "bk", zero, true}), kTopLeft}),
      train("lowest_tiles", bf16, {1, 2, 2, 270, 530}, {mask({blocks, kLikeQ, "qk", bias, true}), only("qkv")}),
  };
}

std::vector<SdpaCase> scores() {
  return {
      // All keys are alike in the first two, so dQ is nothing but rounding errors.
      train("huge_scores", bf16, {1, 2, 2, 70, 300}, {data(Data::huge), only("kv")}),
      train("very_negative_scores", f32, {1, 2, 2, 70, 300}, {data(Data::very_negative), only("kv")}),
      train("low_scores", f32, {1, 1, 1, 200, 333}, {data(Data::low)}),
      train("low_scores_bf16", bf16, {1, 1, 1, 200, 333}, {data(Data::low), no_rest()}),
      train("nan_head", bf16, {1, 2, 2, 70, 200}, {data(Data::nan_head)}),
      train("negative_scale", f16, {1, 2, 2, 200, 200}, {scale(-0.2), kTopLeft}),
      train("zero_scale", f16, {1, 2, 2, 200, 200}, {scale(0), kTopLeft}),
      train("device_scale", bf16, {1, 2, 2, 140, 200}, {device_scale(-7), kInverted}),
      train("window", bf16, {1, 2, 1, 450, 520}, {band(100), kBottomRight}),
      train("window_both_sides", f32, {1, 2, 2, 400, 300}, {band(30, 70)}),
      train("softcap", f16, {1, 2, 2, 140, 270}, {softcap(4), kTopLeft}),
      train("alibi", f32, {2, 3, 1, 140, 270}, {alibi({f32, true}), kBottomRight}),
      train("sinks", bf16, {3, 8, 2, 140, 140}, {sinks(), kTopLeft}),
      train("only_d_sinks", f32, {2, 5, 5, 70, 140}, {sinks({f32, true}), backward({.wanted = "s", .d_lse = true})}),
      train("dropout", bf16, {2, 4, 2, 200, 300}, {dropout(0.3), kBottomRight, kDeviceSeed}),
      train("dropout_f32", f32, {1, 2, 2, 140, 270}, {dropout(0.1)}),
  };
}

std::vector<SdpaCase> sequences() {
  const Change through_lse = backward({.d_lse = true});
  return {
      train("lengths", bf16, {4, 2, 1, 200, 300},
            {q_lengths({200, 70, 0, 131}), kv_lengths({233, 40, 300, 0}, s64), kBottomRight, through_lse}),
      train("lengths_bias_no_dq", bf16, {2, 2, 2, 100, 100},
            {kv_lengths({100, 40}), mask({all, kLikeQ, "hqk", Shown::bias}), only("kvm")}),
      train("lengths_wide_bias_no_dq", f16, {2, 2, 2, 100, 100, 192},
            {kv_lengths({100, 40}), mask({all, kLikeQ, "hqk", Shown::bias}), only("vm")}),
      train("packed", bf16, {6, 2, 2, 600, 600}, {offsets({3, 3, 300, 301, 440, 440, 571}), kTopLeft, laid_out(bshd)}),
      train("packed_cross", f32, {4, 4, 2, 300, 700},
            {q_offsets({0, 140, 141, 200, 290}, s64), kv_offsets({9, 309, 650, 650, 690}), dropout(0.2), sinks()}),
      train("packed_bias", f32, {2, 2, 2, 200, 200}, {offsets({5, 140, 190}), mask({all, kF32, "qk", Shown::bias})}),
      train("packed_wide", bf16, {3, 4, 1, 500, 500, 160},
            {offsets({3, 300, 301, 471}), kTopLeft, softcap(6), dropout(0.2), mask({scattered, kBoolean, "qk"})}),
      train("everything", f32, {3, 4, 2, 200, 300},
            {q_lengths({200, 70, 131}), kv_lengths({290, 200, 54}), band(150), kBottomRight, softcap(6), alibi(),
             sinks(), device_scale(0.15), dropout(0.2), mask({scattered, kF32, "hqk", Shown::bias}), through_lse}),
  };
}

}  // namespace

std::vector<SdpaCase> sdpa_backward_cases() {
  std::vector<SdpaCase> cases;
  for (const auto& family : {shapes(), masks(), scores(), sequences()})
    cases.insert(cases.end(), family.begin(), family.end());
  return cases;
}

}  // namespace fusium::test
