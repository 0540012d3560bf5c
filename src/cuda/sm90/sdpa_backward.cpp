#include <fmt/format.h>

#include "cuda/kernels/sdpa_backward_sm90_config.hpp"
#include "cuda/sdpa_mask_gradient_planning.hpp"
#include "cuda/sdpa_planning.hpp"
#include "cuda/sm90/head_maps.hpp"
#include "cuda/sm90/planners.hpp"

namespace fusium::cuda::sm90 {
namespace {

using Config = SdpaBackwardSm90Config;

constexpr int kPlanes = 3;

/// Q, K, V or dO.
struct Input {
  std::string_view name;
  int operand;
  HeadLayout layout;
  HeadCounts counts;
  int columns;
};

/// A side has two.
std::array<Input, 2> inputs_of(const SdpaBackwardProblem& p, Kept side) {
  const SdpaProblem& f = p.forward;
  const HeadCounts queries{f.batch, f.heads, f.q_len};
  const HeadCounts keys{f.batch, f.kv_heads, f.kv_len};
  if (side == Kept::keys)
    return {{{"K", SdpaProblem::kK, f.k, keys, f.head_dim}, {"V", SdpaProblem::kV, f.v, keys, f.v_dim}}};
  return {
      {{"Q", SdpaProblem::kQ, f.q, queries, f.head_dim}, {"dO", SdpaBackwardProblem::kDO, p.d_o, queries, f.v_dim}}};
}

/// Packed sequences all lie in one batch entry.
i64 rows_of(const Input& input) {
  return i64{input.layout.strides.batch != 0 ? input.counts.batch : 1} * input.counts.heads * input.counts.rows;
}

/// An input as the kernel loads it: in place, or from its planes in the workspace.
class Source {
 public:
  /// Appends the launch that splits f32.
  Source(const Input& input, DType dtype, Program& program) : operand_(input.operand) {
    if (dtype != DType::f32) {
      shape_ = rows_map(dtype, input.layout.strides, {0, input.columns}, input.counts, Config::kRows);
      return;
    }
    constexpr i64 kPitch = kPlanes * 64;
    const HeadCounts& n = input.counts;
    const HeadStrides strides{.batch = input.layout.strides.batch != 0 ? kPitch * n.rows * n.heads : 0,
                              .head = kPitch * n.rows,
                              .row = kPitch,
                              .column = 1};
    shape_ = rows_map(DType::bf16, strides, {0, kPitch}, n, Config::kRows);
    const auto rows = static_cast<int>(rows_of(input));
    planes_ = program.reserve(rows * kPitch * 2);
    program.add({.name = "sdpa_planes",
                 .type = fmt::format("SdpaPlanes<{}>", whole_vectors(input.layout, input.columns, dtype))},
                {.blocks = ceil_div(rows, SdpaPlanesParams::kRows), .threads = SdpaPlanesParams::kThreads},
                [input, rows, offset = *planes_](const Arguments& arguments) {
                  return SdpaPlanesParams{
                      .input = {arguments.operands[input.operand], input.layout.strides, input.columns},
                      .planes = arguments.workspace + offset,
                      .rows = input.counts.rows,
                      .heads = input.counts.heads,
                      .count = rows};
                });
  }

  [[nodiscard]] HeadMap at(const Arguments& arguments) const {
    return shape_.at(planes_ ? arguments.workspace + *planes_ : arguments.operands[operand_]);
  }

 private:
  int operand_;
  std::optional<std::size_t> planes_;
  HeadMapShape shape_;
};

bool has_mask_for_tma(const SdpaProblem& p) {
  return p.mask && p.mask->dtype == p.dtype && p.dtype != DType::f32 && !p.kv_packed && p.mask->strides.column == 1 &&
         !check_layout("the mask", {p.mask->strides, p.mask->alignment}, p.q_len, 1, p.dtype);
}

Config choose_config(const SdpaProblem& p, Kept kept, bool relays, bool adds_dq, const GpuInfo& gpu) {
  Config c{.kept = kept,
           .head_dim = round_up(p.head_dim, 16),
           .v_dim = round_up(p.v_dim, 16),
           .planes = p.dtype == DType::f32 ? kPlanes : 1,
           .consumers = (kept == Kept::keys ? p.kv_len : p.q_len) > Config::kRows ? 2 : 1,
           .kept_stages = 1,
           .stages = 2,
           .relays = relays,
           .adds_dq = adds_dq,
           .adds_mask = false,
           .mask_tiles = has_mask_for_tma(p),
           .features = features_of(p, false)};
  if (c.wide()) c.consumers = 1;
  const auto fits = [&] { return c.shared_bytes() <= gpu.shared_bytes; };
  const auto raise = [&](int& stages, int most) {
    while (stages < most) {
      ++stages;
      if (!fits()) most = --stages;
    }
  };
  if (!fits()) c.mask_tiles = false;
  raise(c.stages, 3);
  raise(c.kept_stages, 2);
  // The steps that are loaded ahead also hide the finding of the next piece.
  raise(c.stages, Config::kMaxStages);
  return c;
}

KernelSource source_of(const Config& c, DType dtype) {
  KernelSource source{
      .name = "sdpa_backward_sm90",
      .type = fmt::format("SdpaBackwardSm90<{}, SdpaBackwardSm90Config{{.kept = Kept({}), .head_dim = {}, .v_dim = {}, "
                          ".planes = {}, .consumers = {}, .kept_stages = {}, .stages = {}, .relays = {}, "
                          ".adds_dq = {}, .adds_mask = {}, .mask_tiles = {}, .features = {}}}>",
                          to_string(dtype), fmt::underlying(c.kept), c.head_dim, c.v_dim, c.planes, c.consumers,
                          c.kept_stages, c.stages, c.relays, c.adds_dq, c.adds_mask, c.mask_tiles,
                          cuda::source_of(c.features)),
      .wgmma = {{dtype, Config::kRows}}};
  for (const int columns : {c.head_dim, c.v_dim}) {
    source.wgmma.push_back({dtype, lesser(columns, 128)});
    if (columns > 128) source.wgmma.push_back({dtype, columns - 128});
  }
  if (c.head_dim % 64 != 0) source.wgmma.push_back({dtype, c.head_dim % 64});
  return source;
}

DqSums choose_dq_sums(const SdpaBackwardProblem& p, const GpuInfo& gpu) {
  const SdpaProblem& f = p.forward;
  const DqSums added{.way = DqSums::added, .columns = round_up(f.head_dim, 64), .at_once = 4};
  if (!p.dq) return {};
  if (f.dtype == DType::f32) return (p.dk || p.dv) && !p.deterministic ? added : DqSums{};
  const Config c = choose_config(f, Kept::keys, true, false, gpu);
  const int rows = Config::kRows * c.consumers;
  if (f.kv_len <= rows) return {.way = DqSums::relayed};
  // Wide heads are bound by adding to the sums, which is fastest if blocks that run together add to the same ones.
  const bool adds = (c.wide() && f.kv_len >= 8 * rows) || relay_is_slow(f, rows, gpu.multiprocessors);
  return adds && !p.deterministic ? added : DqSums{.way = DqSums::relayed, .columns = added.columns};
}

/// Whether the blocks that keep keys can add up a mask's gradient on their way, in sums that stay in L2.
bool may_add_to_mask(const SdpaBackwardProblem& p, const GpuInfo& gpu) {
  const SdpaProblem& f = p.forward;
  if (!p.d_mask || p.deterministic || !(p.dq || p.dk || p.dv) || p.d_mask->strides.row == 0 ||
      p.d_mask->strides.column == 0)
    return false;
  if (f.dtype == DType::f32 || greater(f.head_dim, f.v_dim) > 128 || f.softcap != 0 || f.q_packed || f.kv_packed)
    return false;
  return static_cast<i64>(mask_sums_bytes(p)) <= gpu.l2_bytes / 3;
}

void add_mask_gradient(const SdpaBackwardProblem& p, const BackwardFrame& frame, const std::array<Source, 2>& queries,
                       const std::array<Source, 2>& keys, const GpuInfo& gpu, Program& program) {
  const SdpaProblem& f = p.forward;
  MaskGradientSm90Config c{.head_dim = round_up(f.head_dim, 16),
                           .v_dim = round_up(f.v_dim, 16),
                           .parts = 1,
                           .stages = 4,
                           .features = features_of(f, false)};
  // A second part takes all the registers that these options would need.
  if (greater(c.head_dim, c.v_dim) <= 64 && !c.features.dropout && !c.features.alibi) c.parts = 2;
  while (c.shared_bytes() > gpu.shared_bytes) --c.stages;
  const auto gradient =
      MaskGradient::plan(frame, MaskGradientSm90Config::kRows, 64 * c.parts, gpu.multiprocessors, program);
  if (!gradient) return;
  program.add(
      {.name = "sdpa_mask_gradient_sm90",
       .type = fmt::format("SdpaMaskGradientSm90<{}, {}, MaskGradientSm90Config{{.head_dim = {}, .v_dim = {}, "
                           ".parts = {}, .stages = {}, .features = {}}}>",
                           to_string(f.dtype), to_string(gradient->type()), c.head_dim, c.v_dim, c.parts, c.stages,
                           cuda::source_of(c.features)),
       .wgmma = {{f.dtype, 64}}},
      {.blocks = gradient->blocks(), .threads = MaskGradientSm90Config::kThreads, .shared_bytes = c.shared_bytes()},
      [gradient = *gradient, queries, keys](const Arguments& arguments) {
        return MaskGradientSm90Params{.queries = {queries[0].at(arguments), queries[1].at(arguments)},
                                      .keys = {keys[0].at(arguments), keys[1].at(arguments)},
                                      .gradient = gradient.bind(arguments)};
      });
  gradient->finish(program);
}

}  // namespace

Refusal check(const SdpaBackwardProblem& p) {
  const SdpaProblem& f = p.forward;
  const bool splits = f.dtype == DType::f32;
  if (Refusal refusal = check_common(p)) return refusal;
  if (std::min({f.q_len, f.kv_len, f.head_dim, f.v_dim}) == 0) return "TMA cannot describe an empty tensor";
  if (const int size = std::max(f.head_dim, f.v_dim), limit = splits ? 64 : 256; size > limit) {
    return fmt::format("the head size is {}, and its limit for a backward pass in {} is {}", size, to_string(f.dtype),
                       limit);
  }
  if (!has_vector_gradients(p)) return "the rows of its gradients are not whole, aligned 16 bytes";
  for (const Kept side : {Kept::queries, Kept::keys}) {
    for (const Input& input : inputs_of(p, side)) {
      if (splits && rows_of(input) >= 1 << 30) return fmt::format("{} has 2^30 rows or more", input.name);
      if (splits) continue;
      if (Refusal refusal = check_layout(input.name, input.layout, input.counts.rows, 1, f.dtype)) return refusal;
      if (!whole_vectors(input.layout, input.columns, f.dtype))
        return fmt::format("the rows of {} are not whole 16 bytes", input.name);
    }
  }
  return std::nullopt;
}

Program plan(const SdpaBackwardProblem& p, const GpuInfo& gpu) {
  const SdpaProblem& f = p.forward;
  const DqSums dq = choose_dq_sums(p, gpu);
  const bool relays = dq.way != DqSums::apart && f.dtype != DType::f32;
  const bool adds_dq = dq.way != DqSums::apart && !relays;
  const bool tiled_mask =
      f.dtype != DType::f32 && !f.q_extents && !f.kv_extents && lesser(f.q_len, f.kv_len) > Config::kRows;
  const bool adds_mask = may_add_to_mask(p, gpu) && !tiled_mask;
  Program program;
  const BackwardFrame frame(p, dq, adds_mask, gpu, program);
  if (!tiled_mask && !adds_mask) add_mma_mask_gradient(frame, gpu, program);
  if (!tiled_mask && !p.dq && !p.dk && !p.dv) return program;

  const auto sources_of = [&](Kept side) {
    const auto [first, second] = inputs_of(p, side);
    return std::array{Source(first, f.dtype, program), Source(second, f.dtype, program)};
  };
  const auto queries = sources_of(Kept::queries);
  const auto keys = sources_of(Kept::keys);
  if (tiled_mask) add_mask_gradient(p, frame, queries, keys, gpu, program);
  for (const Kept kept : {Kept::keys, Kept::queries}) {
    Config c = choose_config(f, kept, relays, adds_dq && kept == Kept::keys, gpu);
    c.adds_mask = adds_mask;
    const auto side = BackwardSide::plan(frame, kept, Config::kRows * c.consumers, gpu.multiprocessors, gpu, program);
    if (!side) continue;
    std::optional<HeadMapShape> mask;
    if (f.mask && c.mask_tiles)
      mask = rows_map(f.dtype, f.mask->strides, {0, f.kv_len}, {f.batch, f.heads, f.q_len}, Config::kRows);
    program.add(source_of(c, c.planes > 1 ? DType::bf16 : f.dtype),
                {.blocks = lesser(side->pieces(), gpu.multiprocessors),
                 .threads = c.threads(),
                 .shared_bytes = c.shared_bytes()},
                [side = *side, mask, own = kept == Kept::keys ? keys : queries,
                 other = kept == Kept::keys ? queries : keys](const Arguments& arguments) {
                  return SdpaBackwardSm90Params{
                      .kept = {own[0].at(arguments), own[1].at(arguments)},
                      .streamed = {other[0].at(arguments), other[1].at(arguments)},
                      .mask = mask ? mask->at(arguments.operands[SdpaProblem::kMask]) : HeadMap{},
                      .gradients = side.bind(arguments)};
                });
    side->finish(program);
  }
  frame.finish(program);
  return program;
}

}  // namespace fusium::cuda::sm90
