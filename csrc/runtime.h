// Threads and scratch memory, shared by every instruction set.
#pragma once

#include <cstddef>

#include "kernels.h"

namespace pylla {

// The threads that a job of so many multiply-adds is worth: one, or all. A team of another size
// would make OpenMP end and restart threads of the pool that it shares with torch.
int threads_for(double multiply_adds, int threads);

void run_tasks(Index tasks, int threads, void (*run)(const void* body, Index task),
               const void* body);

// Calls body(task) for each task, on whichever thread is free, and rethrows what one throws.
// Tasks write disjoint outputs, so the schedule never changes a result.
template <class Body>
void parallel_for(Index tasks, int threads, const Body& body) {
  const auto run = [](const void* erased, Index task) {
    (*static_cast<const Body*>(erased))(task);
  };
  run_tasks(tasks, threads, run, &body);
}

// Asks for huge pages under a large contiguous output that is about to be written. Where the system
// gives them only on request, faulting it in by small pages can take longer than computing it.
void prefer_huge_pages(const Array& out);

// Uninitialised memory, aligned to a cache line, for a local variable. It comes off a stack that
// each thread keeps between calls, which spares a call the allocator and fresh pages' faults.
// What the stack cannot hold goes to the heap.
class Allocation {
 public:
  explicit Allocation(std::size_t bytes);
  ~Allocation();
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  void* data() const { return data_; }

 private:
  std::byte* data_;
  std::byte** top_;  // of the stack that data_ came from, if any
};

template <class T>
class Buffer {
 public:
  explicit Buffer(Index count) : memory_(count * sizeof(T)) {}
  T* data() const { return static_cast<T*>(memory_.data()); }
  T& operator[](Index i) const { return data()[i]; }

 private:
  Allocation memory_;
};

}  // namespace pylla
