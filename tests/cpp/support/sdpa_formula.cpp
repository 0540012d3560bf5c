#include "support/sdpa_formula.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/parallel.hpp"

namespace fusium::test {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// The place of an element of a tensor that is broadcast to the index.
i64 row_major(const Dims& shape, const Dims& index) {
  i64 at = 0;
  for (int d = -shape.size(); d < 0; ++d) at = at * shape[d] + (shape[d] == 1 ? 0 : index[d]);
  return at;
}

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
    const Softmax softmax = softmax_of(head, row);
    for (const Weight& weight : softmax.weights) {
      const double dropped = round(weight.value * weight.kept);
      for (i64 d = 0; d < c_.v_dim; ++d) o[d] += dropped * v_[weight.key * c_.v_dim + d];
    }
    std::transform(o, o + c_.v_dim, o, [&](double sum) { return round(sum); });
    return rounded(softmax.lse, DType::f32);
  }

  /// Adds a row's terms to the gradients.
  void differentiate(i64 head, i64 row, SdpaGradientValues& sums) const {
    const Softmax softmax = softmax_of(head, row);
    std::vector<double> q(c_.head_dim);
    std::vector<double> d_o(c_.v_dim);
    for (i64 d = 0; d < c_.head_dim; ++d) q[d] = inputs_.at("q").at({sequence_, head, row, d});
    for (i64 d = 0; d < c_.v_dim; ++d) d_o[d] = inputs_.at("d_o").at({sequence_, head, row, d});

    std::vector<double> d_weights;
    double mean = find("d_lse") != nullptr ? -find("d_lse")->at({sequence_, head, row}) : 0;
    for (const Weight& weight : softmax.weights) {
      float dot = 0;
      for (i64 d = 0; d < c_.v_dim; ++d) dot += static_cast<float>(d_o[d] * v_[weight.key * c_.v_dim + d]);
      mean += weight.value * d_weights.emplace_back(round(round(dot) * weight.kept));
    }
    if (c_.sinks) sums['s'][sequence_ * c_.heads + head] -= round(softmax.sink * mean);

    const HostTensor* const mask = sums.contains('m') ? find("mask") : nullptr;
    const i64 q_at = ((c_.queries && c_.queries->packed ? 0 : sequence_) * c_.heads + head) * c_.q_len + row;
    const i64 kv_at = (c_.keys && c_.keys->packed ? 0 : sequence_) * c_.kv_heads + head / (c_.heads / c_.kv_heads);
    for (std::size_t i = 0; i < d_weights.size(); ++i) {
      const Weight& weight = softmax.weights[i];
      const i64 key = keys_.begin + weight.key;
      const double d_score = round(weight.value * (d_weights[i] - mean));
      if (mask != nullptr) sums['m'][row_major(mask->desc().shape, {sequence_, head, row, key})] += d_score;
      const double d_dot = round(round(d_score * round(1 - weight.tanh * weight.tanh)) * scale());
      const auto add = [](std::vector<double>& target, i64 at, double factor, std::span<const double> terms) {
        for (std::size_t d = 0; d < terms.size(); ++d) target[at * terms.size() + d] += factor * terms[d];
      };
      add(sums['q'], q_at, d_dot, std::span(k_).subspan(weight.key * c_.head_dim, c_.head_dim));
      add(sums['k'], kv_at * c_.kv_len + key, d_dot, q);
      add(sums['v'], kv_at * c_.kv_len + key, round(weight.value * weight.kept), d_o);
    }
  }

 private:
  /// A visible key's. Keys count from the sequence's first.
  struct Weight {
    i64 key;
    double value;  ///< At first the score.
    double tanh;   ///< The softcap's, or 0.
    double kept = 1;
  };

  struct Softmax {
    std::vector<Weight> weights;
    double sink = 0;
    double lse = kHidden;
  };

  [[nodiscard]] double round(double value) const { return rounded(value, c_.dtype); }

  [[nodiscard]] double scale() const {
    const double scale = c_.options.scale.value_or(1 / std::sqrt(std::max(static_cast<double>(c_.head_dim), 1.0)));
    return c_.options.invert_scale ? 1 / scale : scale;
  }

  [[nodiscard]] Softmax softmax_of(i64 head, i64 row) const {
    std::vector<Weight> weights = scores_of(head, row);
    const double sink = c_.sinks ? inputs_.at("sinks").at({sequence_, head}) : kHidden;
    double max = sink;
    for (const Weight& weight : weights) max = std::isnan(weight.value) ? weight.value : std::max(max, weight.value);
    if (max == kHidden) return {};

    double total = std::exp(sink - max);
    for (const Weight& weight : weights) total += std::exp(weight.value - max);
    for (Weight& weight : weights) weight.value = round(std::exp(weight.value - max) / total);
    if (c_.options.dropout > 0) drop(head, row, weights);
    return {.weights = weights, .sink = round(std::exp(sink - max) / total), .lse = max + std::log(total)};
  }

  void drop(i64 head, i64 row, std::vector<Weight>& weights) const {
    const auto added = [&](i64 i) { return c_.device_seed ? static_cast<i64>(inputs_.at("seed").at({i})) : 0; };
    Dropout generator{};
    generator.seed = c_.options.seed + added(0);
    generator.offset = c_.options.offset + added(1);
    generator.first_entry = sequence_;
    const DropoutRow draws = generator.row(0, static_cast<int>(head), static_cast<int>(row));
    for (Weight& weight : weights) {
      const u32 draw = DropoutRow::draw(draws.start, draws.salt, static_cast<u32>(keys_.begin + weight.key));
      weight.kept = draw * 0x1p-32 < c_.options.dropout ? 0 : 1 / (1 - c_.options.dropout);
    }
  }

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

  [[nodiscard]] std::vector<Weight> scores_of(i64 head, i64 row) const {
    const SdpaOptions& options = c_.options;
    // Where f16 scores overflow the formula has no answer, and so no error to compare with: they are kept in f32 there,
    // and also beside a mask's lowest number, where f16 would keep nothing of them.
    const DType type = c_.data == Data::huge || c_.data == Data::very_negative ? DType::f32 : c_.dtype;
    const DType masked_type = c_.mask && c_.mask->lowest ? DType::f32 : type;
    const HostTensor* const mask = find("mask");
    const double slope = c_.alibi ? inputs_.at("slopes").at({sequence_, head}) : 0;
    std::vector<double> q(c_.head_dim);
    for (i64 d = 0; d < c_.head_dim; ++d) q[d] = inputs_.at("q").at({sequence_, head, row, d});

    std::vector<Weight> scores;
    const i64 keys = keys_.end - keys_.begin;
    const i64 shift = options.causal == Causal::bottom_right ? keys - (rows_.end - rows_.begin) : 0;
    for (i64 key = 0; key < keys; ++key) {
      const i64 ahead = key - (row - rows_.begin + shift);
      if (ahead > (options.causal != Causal::none ? 0 : options.window.right.value_or(ahead))) continue;
      if (-ahead > options.window.left.value_or(-ahead)) continue;

      float dot = 0;
      for (i64 d = 0; d < c_.head_dim; ++d) dot += static_cast<float>(q[d] * k_[key * c_.head_dim + d]);
      double score = rounded(rounded(dot, type) * scale(), type);
      const double tanh = options.softcap ? rounded(std::tanh(rounded(score / *options.softcap, type)), type) : 0;
      if (options.softcap) score = rounded(*options.softcap * tanh, type);
      if (slope != 0) score = rounded(score - rounded(slope * static_cast<double>(std::abs(ahead)), type), type);
      if (mask != nullptr) {
        const double element = mask->at({sequence_, head, row, keys_.begin + key});
        const bool boolean = mask->desc().dtype == DType::boolean;
        if (element == (boolean ? 0 : kHidden)) continue;
        if (!boolean) score = rounded(score + element, masked_type);
      }
      if (score != kHidden) scores.push_back({.key = key, .value = score, .tanh = tanh});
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

SdpaGradientValues plain_gradients(const SdpaCase& c, const SdpaInputs& inputs) {
  const Dims& k = inputs.at("k").desc().shape;
  SdpaGradientValues sums;
  sums['q'].resize(inputs.at("q").desc().elements());
  sums['k'].resize(k[0] * k[1] * k[2] * c.head_dim);
  sums['v'].resize(k[0] * k[1] * k[2] * c.v_dim);
  if (c.mask && c.mask->type != MaskType::boolean) sums['m'].resize(inputs.at("mask").desc().elements());
  if (c.sinks) sums['s'].resize(c.batch * c.heads);
  for (i64 sequence = 0; sequence < c.batch; ++sequence) {
    for (i64 head = 0; head < c.heads; ++head) {
      const Head formula(c, inputs, sequence, head / (c.heads / c.kv_heads));
      for (i64 row = c.rows_of(sequence).begin; row < c.rows_of(sequence).end; ++row)
        formula.differentiate(head, row, sums);
    }
  }
  for (auto& [letter, values] : sums) {
    const DType dtype = letter == 'm' ? inputs.at("mask").desc().dtype : c.dtype;
    for (double& value : values) value = rounded(value, dtype);
  }
  return sums;
}

}  // namespace fusium::test
