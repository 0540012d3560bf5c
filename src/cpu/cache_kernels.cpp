// A row is widened into a buffer of f32, where the portable formulas run in plain loops that the compiler vectorizes.
#include "cpu/cache_kernels.hpp"

#include <cstring>
#include <utility>

#include "core/portable/merge.hpp"
#include "core/sdpa_problem.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/cache_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {
namespace {

constexpr int kMaxColumns = SdpaProblem::kMaxHeadSize;
static_assert(kMaxColumns % kLanes == 0);

/// Goes through rows without dividing.
struct Cursor {
  Cursor(i64 index, i64 heads, i64 rows)
      : batch(index / rows / heads), head(index / rows % heads), row(index % rows), heads_(heads), rows_(rows) {}

  void advance() {
    if (++row < rows_) return;
    row = 0;
    if (++head < heads_) return;
    head = 0;
    ++batch;
  }
  [[nodiscard]] i64 in(const HeadLayout& layout) const { return layout.strides.at(batch, head, row); }

  i64 batch, head, row;

 private:
  i64 heads_, rows_;
};

HWY_INLINE void widen_row(const NewTokens& source, const void* data, i64 index, float* values) {
  with_element_type(source.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
    load_row(static_cast<const T*>(data) + index, source.strides.column, source.columns, values);
  });
}

HWY_INLINE void narrow_row(const float* values, int count, DType dtype, void* data, i64 index, i64 stride) {
  with_element_type(dtype, [&]<class T>(T) FUSIUM_LAMBDA {
    T* const row = static_cast<T*>(data) + index;
    int i = 0;
    for (; stride == 1 && i + kLanes <= count; i += kLanes) store(load(values + i), row + i);
    for (; i < count; i += kLanes) store(load(values + i), row + i * stride, stride, count - i);
  });
}

/// Quantizes rows. It holds a scaling for each column, and keeps shared ones from row to row.
class RowQuantizer {
 public:
  explicit RowQuantizer(const CacheWriter& writer) : writer_(writer), levels_(Levels::of(writer.cache.values.kind)) {}

  void write(CacheRow row, const float* values) {
    // The common groups get loops of known lengths.
    if (!writer_.fits_scales) {
      look_up(row);
    } else if (writer_.cache.group == 32) {
      fit<32>(row, values);
    } else if (writer_.cache.group == 64) {
      fit<64>(row, values);
    } else {
      fit<0>(row, values);
    }

    const SideTensor target = writer_.cache.values;
    const int columns = writer_.cache.columns;
    const Levels levels = levels_;
    const auto level = [&](int i) FUSIUM_LAMBDA { return quantize(values[i], inverses_[i], zero_points_[i], levels); };
    for (int i = 0; i < columns; ++i) integers_[i] = level(i);
    const i64 first = row.index_in(target);
    if (bits_of(target.kind) == 4) {
      u8* HWY_RESTRICT bytes = writable<u8>(target) + first / 2;
      for (int i = 0; i < columns / 2; ++i) bytes[i] = pack_nibbles(integers_[2 * i], integers_[2 * i + 1]);
    } else {
      u8* HWY_RESTRICT bytes = writable<u8>(target) + first;
      for (int i = 0; i < columns; ++i) bytes[i * target.strides.column] = static_cast<u8>(integers_[i]);
    }
  }

 private:
  HWY_INLINE void spread(Scaling scaling, int first, int count) {
    for (int i = 0; i < count; ++i) {
      inverses_[first + i] = scaling.inverse_scale;
      zero_points_[first + i] = scaling.zero_point;
    }
  }

  void look_up(CacheRow row) {
    const std::pair place(row.index_in(writer_.cache.scales), row.index_in(writer_.cache.zero_points));
    if (std::exchange(held_, place) == place) return;
    const int size = writer_.cache.group;
    for (int group = 0; group < writer_.groups; ++group) spread(writer_.given(row, group), group * size, size);
  }

  template <int kSize>
  void fit(CacheRow row, const float* values) {
    const int size = kSize > 0 ? kSize : writer_.cache.group;
    for (int group = 0; group < writer_.groups; ++group) {
      Extremes extremes;
#pragma GCC unroll 1
      for (int i = 0; i < size; ++i) extremes.include(values[group * size + i]);
      spread(writer_.fit(row, group, extremes, levels_), group * size, size);
    }
    for (int group = 0; group < writer_.groups; group += 2) {
      const int next = lesser(group + 1, writer_.groups - 1);
      writer_.write_zero_points(row, group, zero_points_[group * size], zero_points_[next * size]);
    }
  }

  const CacheWriter writer_;
  const Levels levels_;
  std::pair<i64, i64> held_{-1, -1};
  HWY_ALIGN float inverses_[kMaxColumns];
  HWY_ALIGN float zero_points_[kMaxColumns];
  HWY_ALIGN int integers_[kMaxColumns];
};

void store_rows(const NewTokens& source, const CacheWriter& writer, i64 begin, i64 end) {
  const SideTensor& target = writer.cache.values;
  const auto size = static_cast<i64>(size_of(source.dtype));
  const bool copies = target.kind == writer.source.kind && target.strides.column == 1 && source.strides.column == 1;
  RowQuantizer quantizer(writer);
  HWY_ALIGN float values[kMaxColumns];
  for (Cursor at(begin, source.heads, source.tokens); begin < end; ++begin, at.advance()) {
    const CacheRow row = writer.locate(static_cast<int>(at.batch), static_cast<int>(at.head), static_cast<int>(at.row));
    if (!row.exists()) continue;
    if (copies) {
      std::memcpy(writable<u8>(target) + row.index_in(target) * size,
                  static_cast<const u8*>(writer.source.data) + at.in(source) * size, source.columns * size);
      continue;
    }
    widen_row(source, writer.source.data, at.in(source), values);
    if (is_floating(target.kind)) {
      narrow_row(values, source.columns, static_cast<DType>(target.kind), writable<void>(target), row.index_in(target),
                 target.strides.column);
    } else {
      quantizer.write(row, values);
    }
  }
}

void scan_rows(const NewTokens& source, const void* data, int head, i64 begin, i64 end, Extremes* columns) {
  if (begin >= end) return;
  const int count = source.columns;
  HWY_ALIGN float values[kMaxColumns];
  HWY_ALIGN u32 lows[kMaxColumns];
  HWY_ALIGN int highs[kMaxColumns];
  std::fill_n(lows, count, Extremes().low);
  std::fill_n(highs, count, Extremes().high);
  for (Cursor at(begin, 1, source.tokens); begin < end; ++begin, at.advance()) {
    widen_row(source, data, source.strides.at(at.batch, head, at.row), values);
    for (int i = 0; i < count; ++i) {
      Extremes column{lows[i], highs[i]};
      column.include(values[i]);
      lows[i] = column.low;
      highs[i] = column.high;
    }
  }
  for (int i = 0; i < count; ++i) columns[i].include(Extremes{lows[i], highs[i]});
}

void merge_rows(const MergeProblem& p, std::span<std::byte* const> operands, i64 begin, i64 end) {
  using enum MergeProblem::Operand;
  const auto columns = static_cast<int>(p.columns);
  HWY_ALIGN float sums[kMaxColumns];
  for (Cursor at(begin, p.heads, p.rows); begin < end; ++begin, at.advance()) {
    const auto lse = [&](std::size_t part) {
      return reinterpret_cast<const float*>(operands[kFirstPart + 2 * part + 1])[at.in(p.parts[part].lse)];
    };
    MergedRow row;
    for (std::size_t part = 0; part < p.parts.size(); ++part) row.see(lse(part));
    for (int i = 0; i < columns; i += kLanes) store(hn::Zero(kF), sums + i);
    for (std::size_t part = 0; part < p.parts.size(); ++part) {
      if (!MergedRow::counts(lse(part))) continue;
      const Vec weight = splat(row.weigh(lse(part)));
      with_element_type(p.dtype, [&]<class T>(T) FUSIUM_LAMBDA {
        const T* o = reinterpret_cast<const T*>(operands[kFirstPart + 2 * part]) + at.in(p.parts[part].o);
        const i64 stride = p.parts[part].o.strides.column;
        const auto add = [&](Vec values, int i)
                             FUSIUM_LAMBDA { store(hn::MulAdd(values, weight, load(sums + i)), sums + i); };
        int i = 0;
        for (; stride == 1 && i + kLanes <= columns; i += kLanes) add(load(o + i), i);
        for (; i < columns; i += kLanes) add(load(o + i * stride, stride, columns - i), i);
      });
    }
    const Vec factor = splat(row.factor());
    for (int i = 0; i < columns; i += kLanes) store(hn::Mul(load(sums + i), factor), sums + i);
    narrow_row(sums, columns, p.out_dtype, operands[kO], at.in(p.result.o), p.result.o.strides.column);
    if (p.has_lse) reinterpret_cast<float*>(operands[kLse])[at.in(p.result.lse)] = row.lse();
  }
}

}  // namespace
}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusium::cpu {

HWY_EXPORT(store_rows);
HWY_EXPORT(scan_rows);
HWY_EXPORT(merge_rows);

void store_rows(const NewTokens& source, const CacheWriter& writer, i64 begin, i64 end) {
  FUSIUM_DISPATCH(store_rows)(source, writer, begin, end);
}

void scan_rows(const NewTokens& source, const void* data, int head, i64 begin, i64 end, Extremes* columns) {
  FUSIUM_DISPATCH(scan_rows)(source, data, head, begin, end, columns);
}

void merge_rows(const MergeProblem& problem, std::span<std::byte* const> operands, i64 begin, i64 end) {
  FUSIUM_DISPATCH(merge_rows)(problem, operands, begin, end);
}

}  // namespace fusium::cpu
#endif
