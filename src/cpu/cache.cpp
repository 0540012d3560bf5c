// Shares the rows of store, quantize and merge among threads.
#include <algorithm>
#include <memory>

#include "core/cache_binding.hpp"
#include "core/parallel.hpp"
#include "cpu/cache_kernels.hpp"
#include "cpu/planners.hpp"

namespace fusium::cpu {
namespace {

/// Enough to hide the cost of starting a task.
constexpr i64 kTaskElements = 1 << 15;

/// Calls body(begin, end) for runs of rows.
template <class Body>
void for_each_run(i64 rows, i64 columns, int threads, const Body& body) {
  const i64 run = ceil_div(kTaskElements, greater(columns, 1));
  const i64 tasks = ceil_div(rows, run);
  parallel_for(tasks, static_cast<int>(lesser(tasks, threads)),
               [&](i64 task, int) { body(task * run, lesser((task + 1) * run, rows)); });
}

Refusal check_types(DType first, DType second) {
  if (first == DType::f64 || second == DType::f64) return "it has no f64 attention, and so no f64 caches or parts";
  return std::nullopt;
}

class StoreStep final : public Step {
 public:
  StoreStep(const StoreProblem& problem, int threads) : p_(problem), threads_(threads) {}

  [[nodiscard]] std::size_t workspace_size() const override { return 0; }
  void run(const Arguments& arguments) const override {
    const CacheWriter writer = bind_to(p_, arguments.operands);
    for_each_run(p_.source.rows(), p_.source.columns, threads_,
                 [&](i64 begin, i64 end) { store_rows(p_.source, writer, begin, end); });
  }

 private:
  StoreProblem p_;
  int threads_;
};

/// The workspace holds the extremes of each column, for each piece of each head's rows.
class CalibrateStep final : public Step {
 public:
  CalibrateStep(const CalibrateProblem& problem, int threads)
      : p_(problem),
        threads_(p_.source.rows() * p_.source.columns > kTaskElements ? threads : 1),
        pieces_(ceil_div(4 * threads_, p_.source.heads)) {}

  [[nodiscard]] std::size_t workspace_size() const override { return tasks() * p_.source.columns * sizeof(Extremes); }

  void run(const Arguments& arguments) const override {
    const NewTokens& x = p_.source;
    auto* const found = reinterpret_cast<Extremes*>(arguments.workspace);
    const i64 rows = i64{x.batch} * x.tokens;
    const i64 run = ceil_div(rows, pieces_);
    parallel_for(tasks(), threads_, [&](i64 task, int) {
      std::uninitialized_default_construct_n(found + task * x.columns, x.columns);
      const i64 begin = task % pieces_ * run;
      scan_rows(x, arguments.operands[CalibrateProblem::kSource], static_cast<int>(task / pieces_), begin,
                lesser(begin + run, rows), found + task * x.columns);
    });

    const CacheWriter writer = bind_to(p_, arguments.operands);
    const i64 sharing = p_.by_head ? pieces_ : tasks();
    for (int head = 0; head * sharing < tasks(); ++head) {
      const auto extremes_of = [&](int group) {
        Extremes all;
        for (i64 task = head * sharing; task < (head + 1) * sharing && group < writer.groups; ++task) {
          for (int i = 0; i < p_.cache.group; ++i) all.include(found[task * x.columns + group * p_.cache.group + i]);
        }
        return all;
      };
      for (int group = 0; group < writer.groups; group += 2)
        writer.fit_pair({.place = {}, .head = head}, group, extremes_of(group), extremes_of(group + 1));
    }
  }

 private:
  [[nodiscard]] i64 tasks() const { return i64{p_.source.heads} * pieces_; }

  CalibrateProblem p_;
  int threads_;
  int pieces_;
};

class MergeStep final : public Step {
 public:
  MergeStep(MergeProblem problem, int threads) : p_(std::move(problem)), threads_(threads) {}

  [[nodiscard]] std::size_t workspace_size() const override { return 0; }
  void run(const Arguments& arguments) const override {
    for_each_run(p_.batch * p_.heads * p_.rows, p_.columns * std::ssize(p_.parts), threads_,
                 [&](i64 begin, i64 end) { merge_rows(p_, arguments.operands, begin, end); });
  }

 private:
  MergeProblem p_;
  int threads_;
};

}  // namespace

Refusal check(const StoreProblem& p) { return check_types(p.source.dtype, p.cache.dtype); }
Refusal check(const CalibrateProblem& p) { return check_types(p.source.dtype, p.cache.dtype); }
Refusal check(const MergeProblem& p) { return check_types(p.dtype, p.out_dtype); }

std::unique_ptr<Step> prepare(const StoreProblem& p, int threads) { return std::make_unique<StoreStep>(p, threads); }
std::unique_ptr<Step> prepare(const CalibrateProblem& p, int threads) {
  return std::make_unique<CalibrateStep>(p, threads);
}
std::unique_ptr<Step> prepare(const MergeProblem& p, int threads) { return std::make_unique<MergeStep>(p, threads); }

}  // namespace fusium::cpu
