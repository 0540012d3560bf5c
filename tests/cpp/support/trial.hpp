// A graph with its data, which any engine must take to the reference's results.
#pragma once

#include <deque>

#include "support/run.hpp"

namespace fusium::test {

/// Each written tensor's elements, in row-major order.
using Results = std::vector<std::vector<double>>;

/// A 4-bit tensor as its bytes.
TensorDesc in_whole_bytes(TensorDesc desc);

/// The largest relative error of rounding to a type.
double epsilon_of(DType dtype);

struct Trial {
  /// Adds an input, whose data is inputs.back().second and is still to be filled.
  Tensor read(const std::string& name, const TensorDesc& desc);
  /// Adds an input that repeats `cycle`.
  Tensor read(const std::string& name, const TensorDesc& desc, const std::vector<double>& cycle);
  /// Adds an input that is stored into. Like an output, it starts with all bits set.
  Tensor cache(const std::string& name, const TensorDesc& desc);
  void output(const Tensor& tensor, const std::optional<TensorDesc>& desc = {});

  /// Nothing if the engine refuses.
  Results run_on(const Target& target);
  /// Every tensor's description and `notes`, to say what failed.
  [[nodiscard]] std::string described() const;

  Graph graph;
  std::deque<std::pair<Tensor, HostTensor>> inputs;
  std::deque<std::pair<Tensor, HostTensor>> written;
  std::string notes;

  /// How far an element may be off before it is rounded, relative to the largest of its tensor or to `least_scale`.
  /// Zero asks for the reference's bits.
  double noise = 0;
  double least_scale = 1;
  /// If set, gives the plain formula's results. Three times its worst error is then allowed too, up to 16 times the
  /// noise.
  std::function<Results()> plain_formula;
};

/// Holds results to a trial's tolerance, element by element.
class Judge {
 public:
  /// The trial is one for the CPU.
  explicit Judge(Trial& trial);

  [[nodiscard]] testing::AssertionResult accepts(const Results& results) const;

 private:
  struct Expected {
    std::string name;
    std::vector<double> values;
    double relative;
    double absolute;
  };
  std::vector<Expected> expected_;
};

}  // namespace fusium::test
