#include "support/sdpa_formula.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/parallel.hpp"

namespace fusium::test {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// One sequence and one KV head, with its keys and values gathered and dequantized.
class Head {
 public:
  Head(const SdpaCase& c, const SdpaInputs& inputs, i64 sequence, i64 kv_head)
      : c_(c),
        inputs_(inputs),
        sequence_(sequence),
        rows_(c.rows_of(sequence)),
        keys_(c.keys_of(sequence)),
        k_(gather("k", kv_head, c.head_dim)),
        v_(gather(c.v_in_k ? "k" : "v", kv_head, c.v_dim)) {}

  /// Returns the LSE.
  double attend(i64 head, i64 row, double* o) const {
    const std::vector<double> scores = scores_of(head, row);
    const double sink = c_.sinks ? inputs_.at("sinks").at({sequence_, head}) : kHidden;
    double max = sink;
    for (const double score : scores) max = std::isnan(score) ? score : std::max(max, score);
    if (max == kHidden) return kHidden;

    double total = std::exp(sink - max);
    for (const double score : scores) total += std::exp(score - max);
    for (i64 key = 0; key < std::ssize(scores); ++key) {
      if (scores[key] == kHidden) continue;
      const double weight = rounded(std::exp(scores[key] - max) / total, c_.dtype);
      for (i64 d = 0; d < c_.v_dim; ++d) o[d] += weight * v_[key * c_.v_dim + d];
    }
    std::transform(o, o + c_.v_dim, o, [&](double sum) { return rounded(sum, c_.dtype); });
    return rounded(max + std::log(total), DType::f32);
  }

 private:
  [[nodiscard]] const HostTensor* find(const std::string& name) const {
    return inputs_.contains(name) ? &inputs_.at(name) : nullptr;
  }

  [[nodiscard]] std::vector<double> gather(const std::string& name, i64 head, i64 columns) const {
    const HostTensor& data = inputs_.at(name);
    const HostTensor* const scales = find(name + "_scales");
    const HostTensor* const zero_points = find(name + "_zero_points");
    std::vector<double> rows;
    for (i64 key = keys_.begin; key < keys_.end; ++key) {
      const auto [outer, row] = slot_of(c_, inputs_, sequence_, key);
      for (i64 d = 0; d < columns; ++d) {
        double value = data.at({outer, head, row, d});
        if (scales != nullptr) {
          const Dims group{outer, head, row, d * scales->desc().shape[-1] / columns};
          value =
              rounded((value - (zero_points != nullptr ? zero_points->at(group) : 0)) * scales->at(group), c_.dtype);
        }
        rows.push_back(value);
      }
    }
    return rows;
  }

  [[nodiscard]] std::vector<double> scores_of(i64 head, i64 row) const {
    const SdpaOptions& options = c_.options;
    double scale = options.scale.value_or(1 / std::sqrt(std::max(static_cast<double>(c_.head_dim), 1.0)));
    if (options.invert_scale) scale = 1 / scale;
    // Where f16 scores overflow the formula has no answer, and so no error to compare with: they are kept in f32 there,
    // and also beside a mask's lowest number, where f16 would keep nothing of them.
    const DType type = c_.data == Data::huge || c_.data == Data::very_negative ? DType::f32 : c_.dtype;
    const DType masked_type = c_.mask && c_.mask->lowest ? DType::f32 : type;
    const HostTensor* const mask = find("mask");
    const double slope = c_.alibi ? inputs_.at("slopes").at({sequence_, head}) : 0;
    std::vector<double> q(c_.head_dim);
    for (i64 d = 0; d < c_.head_dim; ++d) q[d] = inputs_.at("q").at({sequence_, head, row, d});

    std::vector<double> scores(keys_.end - keys_.begin, kHidden);
    const i64 shift = options.causal == Causal::bottom_right ? std::ssize(scores) - (rows_.end - rows_.begin) : 0;
    for (i64 key = 0; key < std::ssize(scores); ++key) {
      const i64 ahead = key - (row - rows_.begin + shift);
      if (ahead > (options.causal != Causal::none ? 0 : options.window.right.value_or(ahead))) continue;
      if (-ahead > options.window.left.value_or(-ahead)) continue;

      float dot = 0;
      for (i64 d = 0; d < c_.head_dim; ++d) dot += static_cast<float>(q[d] * k_[key * c_.head_dim + d]);
      double score = rounded(rounded(dot, type) * scale, type);
      if (const std::optional<double> cap = options.softcap)
        score = rounded(*cap * rounded(std::tanh(rounded(score / *cap, type)), type), type);
      if (slope != 0) score = rounded(score - rounded(slope * static_cast<double>(std::abs(ahead)), type), type);
      if (mask != nullptr) {
        const double element = mask->at({sequence_, head, row, keys_.begin + key});
        const bool boolean = mask->desc().dtype == DType::boolean;
        if (element == (boolean ? 0 : kHidden)) continue;
        if (!boolean) score = rounded(score + element, masked_type);
      }
      scores[key] = score;
    }
    return scores;
  }

  const SdpaCase& c_;
  const SdpaInputs& inputs_;
  i64 sequence_;
  Span rows_;
  Span keys_;
  std::vector<double> k_;
  std::vector<double> v_;
};

}  // namespace

SdpaOutputs plain_formula(const SdpaCase& c, const SdpaInputs& inputs) {
  const i64 outer_size = c.o().shape[0];
  SdpaOutputs outputs{.o = std::vector<double>(c.o().elements()),
                      .lse = std::vector<double>(outer_size * c.heads * c.q_len, kHidden)};
  const i64 group = c.heads / c.kv_heads;
  parallel_for(c.batch * c.kv_heads, default_threads(), [&](i64 index, int) {
    const i64 sequence = index / c.kv_heads;
    const i64 kv_head = index % c.kv_heads;
    const Head formula(c, inputs, sequence, kv_head);
    for (i64 head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      for (i64 row = c.rows_of(sequence).begin; row < c.rows_of(sequence).end; ++row) {
        const i64 at = (sequence % outer_size * c.heads + head) * c.q_len + row;
        outputs.lse[at] = formula.attend(head, row, outputs.o.data() + at * c.v_dim);
      }
    }
  });
  if (!c.lse) outputs.lse.clear();
  return outputs;
}

}  // namespace fusium::test
