#include "core/parallel.hpp"

#include <omp.h>
#include <unistd.h>

#include <array>
#include <atomic>

namespace fusium {
namespace {

// In a forked child, libgomp waits forever for the threads that its parent had. Work there runs on one thread.
const pid_t kLoadingProcess = getpid();

/// A run of tasks, on a cache line of its own.
struct alignas(64) Share {
  i64 next;
  i64 end;
};
constexpr int kMaxShares = 64;

}  // namespace

int default_threads() { return omp_get_max_threads(); }

void run_tasks(i64 tasks, int workers, TaskFunction function, const void* context) {
  if (workers == 1 || tasks <= 1 || getpid() != kLoadingProcess) {
    for (i64 task = 0; task < tasks; ++task) function(context, task, 0);
    return;
  }
  std::array<Share, kMaxShares> shares;
  const int count = lesser(workers, kMaxShares);
  for (int i = 0; i < count; ++i) shares[i] = {.next = tasks * i / count, .end = tasks * (i + 1) / count};

  // The team keeps its size even when tasks are few: libgomp ends and restarts threads whenever the size changes.
#pragma omp parallel num_threads(workers)
  {
    const int worker = omp_get_thread_num();
    for (int i = 0; i < count; ++i) {
      Share& share = shares[(worker + i) % count];
      const std::atomic_ref<i64> next(share.next);
      while (next.load(std::memory_order_relaxed) < share.end) {
        if (const i64 task = next.fetch_add(1, std::memory_order_relaxed); task < share.end)
          function(context, task, worker);
      }
    }
  }
}

}  // namespace fusium
