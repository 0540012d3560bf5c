#include "cpu/epilogue.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace fusium::cpu {

/// What stays the same from one strip of a block to the next.
struct Epilogue::Walk {
  const Block& block;
  std::byte* y;
  std::span<std::byte* const> others;
  int row_dimension;
  int column_dimension;
};

/// Holds some rows of values between passes. The pitch is a whole number of vectors.
struct Epilogue::Strip {
  Elements start;
  int rows;
  int columns;
  int pitch;
};

Epilogue::Epilogue(const TensorDesc& y, PostChain post)
    : y_(y), post_(std::move(post)), kernels_(post_kernels(sum_type(y.dtype))) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](int d) { return std::pair(y.shape[d] == 1, y.strides[d]); });
}

/// The first two are a strip's columns and rows. Dimensions that follow each other in every tensor become one.
std::array<Epilogue::Loop, 5> Epilogue::loops_for(const Block& block) const {
  std::array<Loop, 5> loops{};
  loops.fill({.dimension = order_[0], .size = 1});
  int count = 0;
  for (const int d : order_) {
    if (block.size[d] == 1) continue;
    Loop& last = loops[greater(count - 1, 0)];
    const auto follows = [&](const auto& strides) { return strides[d] == strides[last.dimension] * last.size; };
    const auto operand_follows = [&](const PostStep& step) {
      return !(is_binary(step.kind) || step.keeps()) || follows(step.other.strides);
    };
    if (count > 0 && follows(block.strides) && follows(y_.strides) && std::ranges::all_of(post_, operand_follows)) {
      last.size *= block.size[d];
    } else {
      loops[count++] = {.dimension = d, .size = block.size[d]};
    }
  }
  for (int i = 2; i < count; ++i) {
    if (block.strides[loops[i].dimension] == 1) std::swap(loops[1], loops[i]);
  }
  return loops;
}

void Epilogue::run(const Block& block, std::byte* y, std::span<std::byte* const> others, std::byte* scratch) const {
  const auto loops = loops_for(block);
  const auto [across, columns] = loops[0];
  const auto [down, rows] = loops[1];
  const Walk walk{.block = block, .y = y, .others = others, .row_dimension = down, .column_dimension = across};

  // A transposition goes by squares of vectors, so it needs as many rows as a vector has lanes.
  const bool transposes = rows > 1 && block.strides[across] > 1;
  const i64 widest = transposes ? kStripElements / kernels_.lanes : kStripElements;
  const auto pitch = static_cast<int>(
      round_up(columns <= widest ? columns : ceil_div(columns, ceil_div(columns, widest)), kernels_.lanes));
  const int fitting = kStripElements / pitch;
  const int height = transposes ? fitting / kernels_.lanes * kernels_.lanes : fitting;

  for (i64 outer = 0; outer < loops[2].size * loops[3].size * loops[4].size; ++outer) {
    Extents corner{};
    i64 rest = outer;
    for (int i = 2; rest > 0; rest /= loops[i++].size) corner[loops[i].dimension] += rest % loops[i].size;
    for (i64 row = 0; row < rows; row += height) {
      for (i64 column = 0; column < columns; column += pitch) {
        Extents position = corner;
        position[down] += row;
        position[across] += column;
        finish(walk, position,
               {.start = {scratch, sum_type(y_.dtype)},
                .rows = static_cast<int>(lesser(rows - row, height)),
                .columns = static_cast<int>(lesser(columns - column, pitch)),
                .pitch = pitch});
      }
    }
  }
}

void Epilogue::finish(const Walk& walk, const Extents& position, const Strip& strip) const {
  const auto matrix_of = [&](Elements start, const auto& strides, const Extents& origin) {
    i64 offset = 0;
    for (int d = 0; d < 5; ++d) offset += (origin[d] + position[d]) * strides[d];
    return Matrix{start + offset, strides[walk.row_dimension], strides[walk.column_dimension]};
  };
  Matrix x = matrix_of(walk.block.values, walk.block.strides, {});
  const auto copy_to = [&](const Matrix& from, const Matrix& to) {
    copy(from, to, strip.rows, strip.columns);
    return to;
  };
  const Matrix y = matrix_of({walk.y, y_.dtype}, y_.strides, walk.block.origin);
  const Matrix held{strip.start, strip.pitch, 1};
  const auto in_memory = [&](std::size_t i) {
    return matrix_of({walk.others[i], post_[i].other.dtype}, post_[i].other.strides, walk.block.origin);
  };
  const auto operand_of = [&](std::size_t i) {
    const Matrix other = in_memory(i);
    if (other.start.dtype == held.start.dtype && other.column_stride <= 1) return other;
    // What is broadcast is converted once, and stays broadcast.
    const bool one_row = other.row_stride == 0;
    const bool one_column = other.column_stride == 0;
    const Matrix converted{strip.start + kStripElements, one_row ? 0 : strip.pitch, one_column ? 0 : 1};
    copy(other, converted, one_row ? 1 : strip.rows, one_column ? 1 : strip.columns);
    return converted;
  };
  const auto suits_passes = [&](const Matrix& matrix) {
    return matrix.start.dtype == held.start.dtype && matrix.column_stride == 1;
  };
  if (x.start.dtype != held.start.dtype || (!post_.empty() && !suits_passes(x))) x = copy_to(x, held);

  alignas(double) std::array<std::byte, sizeof(double)> zero{};
  for (std::size_t i = 0; i < post_.size(); ++i) {
    if (post_[i].keeps()) {
      copy_to(x, in_memory(i));
      continue;
    }
    const bool binary = is_binary(post_[i].kind);
    // Adding minus zero changes no value.
    const Matrix other = binary ? operand_of(i) : Matrix{{zero.data(), held.start.dtype}, 0, 0};
    const double alpha = binary ? post_[i].a : -1;
    if (post_[i].kind == PostKind::add && post_[i].form == PostForm::value && i + 1 < post_.size() &&
        !is_binary(post_[i + 1].kind) && !post_[i + 1].keeps())
      ++i;
    const bool finishes = i + 1 == post_.size() && suits_passes(y) && strip.columns >= kernels_.lanes;
    kernels_.apply({.step = post_[i],
                    .rows = strip.rows,
                    .columns = strip.columns,
                    .x = x,
                    .other = other,
                    .alpha = alpha,
                    .target = finishes ? y : held});
    if (finishes) return;
    x = held;
  }
  copy_to(x, y);
}

}  // namespace fusium::cpu
