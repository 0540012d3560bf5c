// The planning that both GPU engines' matrix kernels share: the form, the copies that bring operands into it, and the
// epilogue.
#pragma once

#include "cuda/chain_planning.hpp"
#include "cuda/kernels/conv_form.hpp"
#include "cuda/program.hpp"

namespace fusium::cuda {

/// The limits of both engines.
Refusal check_common(const ConvProblem& problem);

/// Whether the problem is one for the depthwise kernel, rather than for a matrix kernel.
bool is_depthwise(const ConvProblem& problem);

/// Small groups are merged up to `merged_bytes` of channels. At 64, the tensor cores' time for the zeros about equals
/// the time that reading the inputs from shared memory takes anyway.
ConvForm make_form(const ConvProblem& problem, int merged_bytes = 64);
F32Math math_of(const ConvProblem& problem);
/// How many 32-byte steps the tensor cores may sum before their truncation shows; 0 if that is all of the form's.
int steps_between_flushes(const ConvProblem& problem, const ConvForm& form);

/// Whether the form can read x where it lies, with its channels contiguous.
bool input_fits(const ConvProblem& problem, const ConvForm& form);
/// Whether no dimension that the form steps along has a stride that is not positive, or one too large for TMA.
bool has_ordinary_strides(const TensorDesc& desc);

/// The form's input, which is x itself or a copy in the workspace.
class FormInput {
 public:
  /// Unless `in_place`, appends the copy to the program. That may cut f32 into planes of bf16, which follow each other
  /// along the batch. The problem's x describes `operand`.
  FormInput(const ConvProblem& problem, const ConvForm& form, bool in_place, Program& program, int bf16_planes = 0,
            ConvProblem::Operand operand = ConvProblem::kX);

  [[nodiscard]] std::byte* address(const Arguments& arguments) const {
    return in_place_ ? arguments.operands[operand_] : arguments.workspace + offset_;
  }

  TensorDesc desc;
  int group_pitch;  ///< Channels from one group to the next.

 private:
  bool in_place_;
  ConvProblem::Operand operand_;
  std::size_t offset_ = 0;
};

/// The form's weight, which is the problem's own or a packed copy. Make it before anything else is added to the
/// program.
class FormWeight {
 public:
  /// With `across`, which lies_across() allows, it stays as it is.
  FormWeight(const ConvProblem& problem, const ConvForm& form, Program& program, bool across = false);

  /// Whether it has one tap and may change, and its columns are contiguous rather than its channels.
  static bool lies_across(const ConvProblem& problem, const ConvForm& form);

  [[nodiscard]] std::byte* address(const Arguments& arguments) const {
    return in_place_ ? arguments.operands[ConvProblem::kWeight] : arguments.packed_weight;
  }

  TensorDesc desc;  ///< (plane, group, column, tap, channel).

 private:
  bool in_place_ = false;
};

struct EpilogueNeeds {
  int tile_columns;
  bool paired_rows;                ///< Whether rows 2i and 2i + 1 of a tile are always neighbours along the width.
  bool reads_past_group = false;   ///< Whether the next group's channels meet zero weights.
  Access slab = Access::elements;  ///< The kind of slab or mirror that outputs go through, if they do.
  int slab_columns = 0;
  const TensorDesc* staged_operand = nullptr;
};

/// The type of a kernel's ConvEpilogue.
std::string epilogue_type(const ConvProblem& problem, const ConvForm& form, const EpilogueNeeds& needs);

/// Fills in the `output` and `chain` of a matrix kernel's parameters.
class EpilogueBinder {
 public:
  EpilogueBinder(const ConvProblem& problem, const ConvForm& form);

  void bind(const Arguments& arguments, ConvOutput& output, HostChain& chain) const;

 private:
  ConvOutput output_;
  ChainBinder chain_;
};

}  // namespace fusium::cuda
