#include "core/parallel.hpp"

#include <omp.h>
#include <unistd.h>

#include <atomic>

namespace fusium {
namespace {

// In a forked child, libgomp waits forever for the threads that its parent had. Work there runs on one thread.
const pid_t kLoadingProcess = getpid();

}  // namespace

int default_threads() { return omp_get_max_threads(); }

void run_tasks(i64 tasks, int workers, TaskFunction function, const void* context) {
  if (workers == 1 || tasks <= 1 || getpid() != kLoadingProcess) {
    for (i64 task = 0; task < tasks; ++task) function(context, task, 0);
    return;
  }
  // The team keeps its size even when tasks are few: libgomp ends and restarts threads whenever the size changes.
  std::atomic<i64> next = 0;
#pragma omp parallel num_threads(workers)
  for (i64 task = next++; task < tasks; task = next++) function(context, task, omp_get_thread_num());
}

}  // namespace fusium
