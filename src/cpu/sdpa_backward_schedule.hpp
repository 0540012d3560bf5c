// Divides attention's backward pass among threads so that no two add to the same sums, which makes every run alike.
//
// A share is the rows of one sequence and KV head or, where those are too few for the threads, one of several splits of
// them, each with sums of its own for dK and dV. A job is one share, unless the mask's gradient is wanted: then the
// shares that add to the same part of it are dealt out to one job, or to a few that each have a copy of that part.
#pragma once

#include <array>

#include "core/sdpa_problem.hpp"

namespace fusium::cpu {

class BackwardSchedule {
 public:
  struct Share {
    int batch;
    int kv_head;
    int split;
  };

  BackwardSchedule(const SdpaBackwardProblem& problem, int threads, int panel_rows);

  [[nodiscard]] int splits() const { return sizes_[2]; }
  [[nodiscard]] int copies() const { return copies_; }
  /// Job j has copy j % copies() of part j / copies().
  [[nodiscard]] i64 jobs() const { return parts_ * copies_; }

  template <class Body>
  void for_each_share(i64 job, const Body& body) const {
    for (i64 sharer = job % copies_; sharer < sharers_; sharer += copies_) body(share(job / copies_, sharer));
  }

 private:
  [[nodiscard]] Share share(i64 part, i64 sharer) const;

  // Each by batch, KV head and split.
  std::array<int, 3> sizes_;
  std::array<bool, 3> summed_{};  ///< Whether the mask's gradient is.
  i64 parts_ = 1;
  i64 sharers_ = 1;  ///< Of each part.
  int copies_ = 1;
};

}  // namespace fusium::cpu
