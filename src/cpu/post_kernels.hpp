// Each post-op as a pass over a strip of values that lies in L1.
#pragma once

#include "core/post_ops.hpp"
#include "cpu/copy.hpp"

namespace fusium::cpu {

/// Values of the sum type. The pitch is a whole number of vectors, and kStripSlack elements after the end may be used.
struct Strip {
  Elements start;
  int rows;
  int columns;
  int pitch;

  [[nodiscard]] Matrix matrix() const { return {start, pitch, 1}; }
};

constexpr int kStripSlack = 64;

/// A unary step changes the strip in place. A binary one fills it from `x`, which may be the strip, and `other`. Both
/// have the sum type; x has a column stride of 1, and other of 0 or 1.
using PostKernel = void(const PostStep& step, const Strip& strip, const Matrix& x, const Matrix& other);

struct PostKernels {
  int lanes;
  PostKernel* apply;
};

/// Those of the best instruction set, for a sum type.
PostKernels post_kernels(DType dtype);

PostKernel apply_to_f64;

/// Calls body.operator()<kind>().
template <class Body>
FUSIUM_PORTABLE void with_post_kind(PostKind kind, const Body& body) {
#define FUSIUM_CASE(name, ...) \
  case PostKind::name: return body.template operator()<PostKind::name>();
  switch (kind) { FUSIUM_POST_OPS(FUSIUM_CASE) }
#undef FUSIUM_CASE
}

}  // namespace fusium::cpu
