// Each post-op as a pass over a matrix.
#pragma once

#include "core/post_ops.hpp"
#include "cpu/copy.hpp"

namespace fusium::cpu {

/// target = step(x), for matrices of the sum type, of which any may be the target itself. The column strides are 1, or
/// 0 for `other`. Rows shorter than a vector are written as whole vectors.
struct PostPass {
  const PostStep& step;
  int rows;
  int columns;
  Matrix x;
  /// A binary step's operand. A unary step is applied to x + alpha * other, which saves a bias its own pass.
  Matrix other;
  double alpha;
  Matrix target;
};

using PostKernel = void(const PostPass& pass);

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

/// Calls body<kind, form>().
template <class Body>
void with_post_step(const PostStep& step, const Body& body) {
  with_post_kind(step.kind, [&]<PostKind kKind>() {
    if (step.form == PostForm::value) return body.template operator()<kKind, PostForm::value>();
    if constexpr (is_binary(kKind)) {
      if (step.form == PostForm::right_slope) return body.template operator()<kKind, PostForm::right_slope>();
    }
    if constexpr (kKind == PostKind::mul) {
      if (step.form == PostForm::chain_rule) return body.template operator()<kKind, PostForm::chain_rule>();
    }
    body.template operator()<kKind, PostForm::slope>();
  });
}

}  // namespace fusium::cpu
