// The CPU's threads. Nothing else uses OpenMP.
#pragma once

#include "core/portable/prelude.hpp"

namespace fusium {

/// The threads that OpenMP would give a parallel region here.
int default_threads();

using TaskFunction = void (*)(const void* context, i64 task, int worker);
void run_tasks(i64 tasks, int workers, TaskFunction function, const void* context);

/// Calls body(task, worker) for each task in [0, tasks). Each worker in [0, workers) goes through a run of
/// neighbouring tasks in order, and then helps with the others' runs. The body must not throw.
template <class Body>
void parallel_for(i64 tasks, int workers, const Body& body) {
  const auto call = [](const void* context, i64 task, int worker) {
    (*static_cast<const Body*>(context))(task, worker);
  };
  run_tasks(tasks, workers, call, &body);
}

}  // namespace fusium
