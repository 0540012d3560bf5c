// Trials whose offsets do not fit 32 bits, at the cost of address space rather than of time.
#pragma once

#include "support/draw.hpp"

namespace fusium::test {

/// Memory that is copied in pieces. On the CPU only the pages that are touched exist, and those on either side fault.
class SparseBuffer {
 public:
  /// Which end lies against a page that faults, as closely as the alignment allows.
  enum class Edge : u8 { first, last };

  SparseBuffer(const Device& device, std::size_t bytes, std::size_t alignment = 16, Edge edge = Edge::last);

  [[nodiscard]] std::byte* data() const { return data_; }
  /// To or from this buffer.
  void copy(void* target, const void* source, std::size_t bytes) const;

 private:
  Device device_;
  std::shared_ptr<void> owner_;
  std::byte* data_;
};

/// Changes the graph, so that the outermost dimension of up to three of its tensors spans 2^31 bytes, 2^32 bytes or
/// 2^31 elements. The trial's data stays as it is, so only `run_far_apart` can run it afterwards.
void move_far_apart(Trial& trial, Dice& dice);

Results run_far_apart(const Trial& trial, const Target& target, SparseBuffer::Edge edge = SparseBuffer::Edge::last);

}  // namespace fusium::test
