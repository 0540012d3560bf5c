#include "graph/nodes/sdpa_calls.hpp"

#include <algorithm>
#include <bit>

#include "core/tensor.hpp"

namespace fusium::detail {
namespace {

using enum SdpaProblem::Operand;

/// The forward operand that an operand is, or is the gradient of.
int forward_operand(int operand) {
  constexpr std::array kDifferentiated{kO, kLse, kQ, kK, kV, kMask, kSinks};
  static_assert(kOperands + kDifferentiated.size() == SdpaBackwardProblem::kOperands);
  return operand < kOperands ? operand : int{kDifferentiated[operand - kOperands]};
}

}  // namespace

SdpaCalls::SdpaCalls(const SdpaShapes& shapes, const SdpaValues& values)
    : shapes_(shapes), values_(values), descs_(over_batch()), loop_(descs_, shapes.batch().size(), 1) {
  if (shapes.paged()) {
    for (int i = kK; i <= kVZeroPoints; ++i) {
      const bool by_page = values[i] != nullptr && values[i]->desc.rank() == 4 && values[i]->desc.shape[0] > 1;
      descs_[i].strides[0] = by_page ? values[i]->desc.strides[0] : 0;
    }
  }
  // A single sequence still has two offsets.
  if (shapes.common().q_packed) descs_[kQExtents].strides[0] = values[kQExtents]->desc.strides[0];
  if (shapes.common().kv_packed) descs_[kKvExtents].strides[0] = values[kKvExtents]->desc.strides[0];
}

SdpaCalls::Descs SdpaCalls::over_batch() const {
  Descs descs;
  for (int i = 0; i < kEntries; ++i) descs[i] = shapes_.over_batch(forward_operand(i), values_[i]);
  descs[kEntries] = {DType::u8, shapes_.over_batch(kQ, nullptr).shape};
  return descs;
}

SdpaProblem SdpaCalls::forward() const {
  SdpaProblem p = shapes_.common();
  p.out_dtype = descs_[kO].dtype;
  p.batch = static_cast<int>(descs_[kQ].shape[0]);
  p.q = head_layout(descs_[kQ]);
  p.o = head_layout(descs_[kO]);
  p.lse = head_layout(descs_[kLse]);
  p.has_lse = values_[kLse] != nullptr;
  p.lse_rest = side(kLseRest);
  p.k = kv_layout(shapes_.kv(kK), std::span(descs_).subspan(kK));
  p.v = kv_layout(shapes_.kv(kV), std::span(descs_).subspan(kV));
  p.v_in_k = !p.k.scales && !p.v.scales && values_[kK]->locate() == values_[kV]->locate() &&
             descs_[kK].strides == descs_[kV].strides && p.v_dim <= p.head_dim;
  p.q_extents = side(kQExtents);
  p.kv_extents = side(kKvExtents);
  if (shapes_.paged()) {
    const Dims& pool = values_[kK]->desc.shape;
    p.pages = {.table = side_layout(descs_[kPageTable]),
               .size_log2 = std::countr_zero(static_cast<u64>(pool[2])),
               .pool = static_cast<int>(pool[0])};
  }
  p.device_scale = side(kScale);
  p.slopes = side(kSlopes);
  p.mask = side(kMask);
  p.sinks = side(kSinks);
  p.device_seed = side(kSeed);
  p.dropout.entry_step = descs_[kEntries].strides[0];
  return p;
}

std::optional<HeadLayout> SdpaCalls::head(int operand) const {
  return values_[operand] != nullptr ? std::optional(head_layout(descs_[operand])) : std::nullopt;
}

std::optional<SideLayout> SdpaCalls::side(int operand) const {
  return values_[operand] != nullptr ? std::optional(side_layout(descs_[operand])) : std::nullopt;
}

bool SdpaCalls::one_kv_head() const {
  return std::all_of(&descs_[kK], &descs_[kVZeroPoints] + 1,
                     [](const TensorDesc& desc) { return desc.strides[1] == 0; });
}

bool SdpaCalls::shared_by_calls(int operand) const {
  for (i64 index = 1; index < loop_.count(); ++index) {
    if (loop_.byte_offset(operand, index) == 0) return true;
  }
  return false;
}

void SdpaCalls::emit(const std::string& node, const std::function<Problem(i64)>& problem,
                     std::vector<Call>& calls) const {
  const int operands = values_[SdpaBackwardProblem::kDO] != nullptr ? kEntries : int{kOperands};
  for (i64 index = 0; index < loop_.count(); ++index) {
    Call& call = calls.emplace_back(Call{.node = node,
                                         .problem = problem(loop_.byte_offset(kEntries, index)),
                                         .operands = std::vector<OperandRef>(operands)});
    for (int i = 0; i < operands; ++i) {
      if (values_[i] != nullptr) call.operands[i] = values_[i]->locate(loop_.byte_offset(i, index));
    }
  }
}

}  // namespace fusium::detail
