// ATen's flash kernel calls a BLAS for each block, which packs both operands every time, and it
// skips hidden scores only in blocks of 512 keys. It has no dropout, and gives a mask no gradient.
// Here a head's keys and values are packed once.
#include "cpu/short_attention.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <cmath>

#include "cpu/lanes.h"
#include "cpu/parts.h"
#include "device/split_mix.h"

namespace xlaplugin {
namespace {

// As in `_lowering/platforms/cpu/attention.py`.
constexpr int64_t kMaxKeys = 1024, kMinQueries = 8;
// The sums of a tile fill 12 of the 16 vector registers.
constexpr int64_t kTileRows = 6, kPanel = 2 * kLanes;
constexpr int64_t kQueriesAtOnce = 8 * kTileRows;
constexpr int64_t kScoresForAThread = 1 << 12;
constexpr float kHidden = -std::numeric_limits<float>::infinity();

typedef int32_t Integers __attribute__((vector_size(sizeof(Lanes))));

struct Strided {
  float* first;
  int64_t row_step, column_step;

  float* row(int64_t index) const { return first + index * row_step; }
  Strided from(int64_t index) const { return {row(index), row_step, column_step}; }
  Strided transposed() const { return {first, column_step, row_step}; }
};

// One head of a tensor, as (positions, features).
Strided head_of(const at::Tensor& x, int64_t item, int64_t head) {
  auto* first = static_cast<float*>(x.data_ptr()) + item * x.stride(0) + head * x.stride(1);
  return {first, x.stride(2), x.dim() == 4 ? x.stride(3) : 1};
}

// A matrix with room for whole tiles.
class Scratch {
 public:
  Scratch(int64_t rows, int64_t columns)
      : pitch_(at::round_up(columns, kPanel)), numbers_(at::round_up(rows, kTileRows) * pitch_) {}

  Strided view() { return {numbers_.data(), pitch_, 1}; }
  void clear() { std::ranges::fill(numbers_, 0.f); }

 private:
  int64_t pitch_;
  std::vector<float> numbers_;
};

// The right operand of a matmul, as strips of `kPanel` columns.
class Panels {
 public:
  Panels(int64_t rows, int64_t columns)
      : rows_(rows), columns_(columns), numbers_(rows * at::round_up(columns, kPanel)) {}

  const float* panel(int64_t column) const { return numbers_.data() + column * rows_; }

  XLA_INLINED void pack(Strided source, int64_t rows) {
    for (int64_t column = 0; column < columns_; column += kPanel) {
      int64_t count = std::min(kPanel, columns_ - column);
      float* target = numbers_.data() + column * rows_;
      for (int64_t row = 0; row < rows; ++row, target += kPanel) {
        const float* from = source.row(row) + column * source.column_step;
        if (count == kPanel && source.column_step == 1) {
          lanes(target) = lanes(from), lanes(target + kLanes) = lanes(from + kLanes);
        } else {
          for (int64_t i = 0; i < count; ++i) target[i] = from[i * source.column_step];
        }
      }
    }
  }

 private:
  int64_t rows_, columns_;
  std::vector<float> numbers_;
};

// `product`, a `Scratch`, becomes or grows by `a @ b`.
XLA_VECTORISED void multiply(Strided a, const Panels& b, Strided product, int64_t rows,
                             int64_t inner, int64_t columns, bool adds) {
  for (int64_t column = 0; column < columns; column += kPanel) {
    for (int64_t row = 0; row < rows; row += kTileRows) {
      const float *left[kTileRows], *right = b.panel(column);
#pragma GCC unroll 6
      for (int i = 0; i < kTileRows; ++i) left[i] = a.row(std::min(row + i, rows - 1));
      Lanes sums[2 * kTileRows] = {};
#pragma GCC unroll 2
      for (int64_t term = 0; term < inner; ++term, right += kPanel) {
#pragma GCC unroll 12
        for (int i = 0; i < 2 * kTileRows; ++i) {
          sums[i] += left[i / 2][term * a.column_step] * lanes(right + i % 2 * kLanes);
        }
      }
#pragma GCC unroll 12
      for (int i = 0; i < 2 * kTileRows; ++i) {
        Lanes& target = lanes(product.row(row + i / 2) + column + i % 2 * kLanes);
        target = adds ? target + sums[i] : sums[i];
      }
    }
  }
}

// Replaces `x` with its exponential, within two bits. What would be denormal becomes 0.
XLA_INLINED void exponentiate(Lanes& x) {
  constexpr float kRounder = 0x1.8p23f;  // A sum with it holds the nearest integer in its low bits.
  Lanes bounded = x > 88.f ? Lanes{} + 88.f : x, shifted = bounded * 1.44269504f + kRounder;
  Lanes twos = shifted - kRounder;
  // The first part of log(2) has so few bits that its product is exact.
  Lanes rest = bounded - twos * 0.693359375f + twos * 2.12194440e-4f, series = Lanes{} + 1 / 5040.f;
#pragma GCC unroll 7
  for (float term : {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f}) {
    series = series * rest + term;
  }
  x = x < -87.f ? Lanes{} : series * (Lanes)(((Integers)shifted + 127) << 23);
}

// Sets the first `count` factors, and those up to a whole vector, to `kept` or to 0.
XLA_VECTORISED_INTEGERS void draw_factors(float* factors, int64_t count, uint64_t seed,
                                          DropoutMask mask, float kept) {
  typedef uint64_t States __attribute__((vector_size(sizeof(Lanes))));
  // A probability just below 1 rounds to 2^31.
  auto last_dropped = static_cast<int32_t>(int64_t{mask.threshold} - 1);
  States next = seed + States{0, 2, 4, 6} * kSplitMixStep;
  for (int64_t i = 0; i < count; i += kLanes, next += kLanes * kSplitMixStep) {
    States even = next, odd = next + kSplitMixStep;
    scramble(even), scramble(odd);
    auto bits = (Integers)(even >> 33 | odd >> 33 << 32);
    lanes(factors + i) = bits > last_dropped ? Lanes{} + kept : Lanes{};
  }
}

class Problem {
 public:
  explicit Problem(const Attention& call)
      : queries(call.q.size(2)),
        keys(call.k.size(2)),
        features(call.q.size(3)),
        key_heads(call.k.size(1)),
        group(call.q.size(1) / key_heads),
        scale(static_cast<float>(call.scale)),
        kept_scale(static_cast<float>(1 / (1 - call.dropout))),
        drops(call.dropout != 0),
        call_(call),
        dropout_(call.dropout),
        mask_(call.mask ? call.mask->expand({call.q.size(0), call.q.size(1), queries, keys})
                        : at::Tensor()) {}

  // Calls `work` for ranges of the key heads of all items.
  template <typename Work>
  void in_parallel(const Work& work) const {
    int64_t grain = at::ceil_div(kScoresForAThread, group * queries * keys);
    in_parts(call_.q.size(0) * key_heads, grain, work);
  }

  // How many keys the queries before `end` may see.
  int64_t seen(int64_t end) const { return call_.causal ? std::min(end, keys) : keys; }

  Strided mask(int64_t item, int64_t head) const {
    return mask_.defined() ? head_of(mask_, item, head) : Strided{};
  }

  // Scales and masks the products of one query with the first `count` keys, and hides the padding.
  XLA_INLINED void finish_scores(float* scores, int64_t query, int64_t count, Strided mask) const {
    int64_t end = at::round_up(count, kLanes), i = 0;
    for (int64_t j = 0; j < end; j += kLanes) lanes(scores + j) *= scale;
    if (const float* terms = mask.first ? mask.row(query) : nullptr) {
      for (; i + kLanes <= count; i += kLanes) lanes(scores + i) += lanes(terms + i);
      for (; i < count; ++i) scores[i] += terms[i];
    }
    std::fill(scores + seen(query + 1), scores + end, kHidden);
  }

  // Sets what dropout multiplies each of a query's first `count` weights by.
  XLA_INLINED void draw(float* factors, int64_t item, int64_t head, int64_t query,
                        int64_t count) const {
    uint64_t seed = call_.seeds->accessor<const int64_t, 3>()[item][head][query];
    draw_factors(factors, count, seed, dropout_, kept_scale);
  }

  const int64_t queries, keys, features, key_heads, group;
  const float scale, kept_scale;
  const bool drops;

 private:
  const Attention& call_;
  DropoutMask dropout_;
  at::Tensor mask_;
};

XLA_INLINED void copy_row(const float* source, float* target, int64_t length, float factor) {
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) lanes(target + i) = lanes(source + i) * factor;
  for (; i < length; ++i) target[i] = source[i] * factor;
}

// Turns scores into weights that are not yet normalised. Gives their sum and the top score.
XLA_INLINED std::pair<float, float> weigh(float* scores, int64_t count) {
  Lanes tops = Lanes{} + kHidden, sums = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    tops = lanes(scores + i) > tops ? lanes(scores + i) : tops;
  }
  float top = kHidden;
  for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
  if (top == kHidden) top = 0;  // A query that may see no key gives zeros.
  for (int64_t i = 0; i < count; i += kLanes) {
    exponentiate(lanes(scores + i) -= top);
    sums += lanes(scores + i);
  }
  float total = sum_of(sums);
  return {total == 0 ? 1 : total, top};
}

XLA_VECTORISED void attend(const Problem& p, const Attention& call, const at::Tensor& y,
                           const at::Tensor& logs, int64_t begin, int64_t end) {
  Panels keys(p.features, p.keys), values(p.keys, p.features);
  Scratch weights(kQueriesAtOnce, p.keys), mixed(kQueriesAtOnce, p.features), drawn(1, p.keys);
  float* factors = drawn.view().first;
  for (int64_t index = begin; index < end; ++index) {
    int64_t item = index / p.key_heads, shared = index % p.key_heads;
    keys.pack(head_of(call.k, item, shared).transposed(), p.features);
    values.pack(head_of(call.v, item, shared), p.keys);
    for (int64_t head = shared * p.group; head < (shared + 1) * p.group; ++head) {
      Strided queries = head_of(call.q, item, head), mask = p.mask(item, head);
      Strided results = head_of(y, item, head), own_logs = head_of(logs, item, head);
      for (int64_t first = 0; first < p.queries; first += kQueriesAtOnce) {
        int64_t rows = std::min(kQueriesAtOnce, p.queries - first), seen = p.seen(first + rows);
        float totals[kQueriesAtOnce];
        multiply(queries.from(first), keys, weights.view(), rows, p.features, seen, false);
        for (int64_t row = 0; row < rows; ++row) {
          float* weight = weights.view().row(row);
          p.finish_scores(weight, first + row, seen, mask);
          auto [total, top] = weigh(weight, seen);
          *own_logs.row(first + row) = top + std::log(totals[row] = total);
          if (!p.drops) continue;
          p.draw(factors, item, head, first + row, p.seen(first + row + 1));
          for (int64_t i = 0; i < seen; i += kLanes) lanes(weight + i) *= lanes(factors + i);
        }
        multiply(weights.view(), values, mixed.view(), rows, seen, p.features, false);
        for (int64_t row = 0; row < rows; ++row) {
          copy_row(mixed.view().row(row), results.row(first + row), p.features, 1 / totals[row]);
        }
      }
    }
  }
}

XLA_INLINED float dot(const float* a, const float* b, int64_t length) {
  Lanes sums = {};
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) sums += lanes(a + i) * lanes(b + i);
  float sum = sum_of(sums);
  for (; i < length; ++i) sum += a[i] * b[i];
  return sum;
}

// Turns a query's scores into its weights after dropout, and the gradient of those into that of the
// scores. Like eager's decomposition it normalises anew, since a mask of huge numbers leaves no
// trace of the sum in a saved logarithm.
XLA_INLINED void differentiate_softmax(float* weight, float* d_score, const float* factors,
                                       int64_t count) {
  float share = 1 / weigh(weight, count).first;
  for (int64_t i = 0; i < count; i += kLanes) {
    lanes(weight + i) *= share;
    lanes(d_score + i) *= lanes(factors + i);
  }
  float mean = dot(weight, d_score, count);
  for (int64_t i = 0; i < count; i += kLanes) {
    lanes(d_score + i) = lanes(weight + i) * (lanes(d_score + i) - mean);
    lanes(weight + i) *= lanes(factors + i);
  }
}

// `saved` has the gradient, the result and the logs. `gradients` are as `backward` gives them.
XLA_VECTORISED void attend_backward(const Problem& p, const Attention& call,
                                    const std::array<at::Tensor, 3>& saved,
                                    const std::vector<at::Tensor>& gradients, int64_t begin,
                                    int64_t end) {
  const auto& [grad, y, logs] = saved;
  const bool of_scores = gradients.size() > 3;
  Panels keys_across(p.features, p.keys), values_across(p.features, p.keys);
  Panels keys(p.keys, p.features), block(kQueriesAtOnce, p.features);
  Scratch weights(kQueriesAtOnce, p.keys), d_scores(kQueriesAtOnce, p.keys);
  Scratch d_query(kQueriesAtOnce, p.features);
  Scratch d_key(p.keys, p.features), d_value(p.keys, p.features);
  std::vector<float> factors(at::round_up(p.keys, kLanes), 1);
  for (int64_t index = begin; index < end; ++index) {
    int64_t item = index / p.key_heads, shared = index % p.key_heads;
    keys.pack(head_of(call.k, item, shared), p.keys);
    keys_across.pack(head_of(call.k, item, shared).transposed(), p.features);
    values_across.pack(head_of(call.v, item, shared).transposed(), p.features);
    d_key.clear(), d_value.clear();
    for (int64_t head = shared * p.group; head < (shared + 1) * p.group; ++head) {
      Strided mask = p.mask(item, head), own_logs = head_of(logs, item, head);
      for (int64_t first = 0; first < p.queries; first += kQueriesAtOnce) {
        int64_t rows = std::min(kQueriesAtOnce, p.queries - first);
        // A multiple of a tile's rows, or all the keys, so that no tile adds to a row past them.
        int64_t seen = p.seen(first + kQueriesAtOnce);
        auto part = [&](const at::Tensor& x) { return head_of(x, item, head).from(first); };
        Strided queries = part(call.q), grads = part(grad), results = part(y);
        Strided kept_scores = of_scores ? part(gradients[3]) : Strided{};
        multiply(queries, keys_across, weights.view(), rows, p.features, seen, false);
        multiply(grads, values_across, d_scores.view(), rows, p.features, seen, false);
        for (int64_t row = 0; row < rows; ++row) {
          float *weight = weights.view().row(row), *d_score = d_scores.view().row(row);
          p.finish_scores(weight, first + row, seen, mask);
          if (p.drops) p.draw(factors.data(), item, head, first + row, p.seen(first + row + 1));
          if (p.drops || of_scores) {
            differentiate_softmax(weight, d_score, factors.data(), seen);
            if (of_scores) copy_row(d_score, kept_scores.row(row), seen, 1);
            continue;
          }
          float mean = dot(grads.row(row), results.row(row), p.features);
          float log = *own_logs.row(first + row);
          for (int64_t i = 0; i < seen; i += kLanes) {
            exponentiate(lanes(weight + i) -= log);
            lanes(d_score + i) = lanes(weight + i) * (lanes(d_score + i) - mean);
          }
        }
        multiply(d_scores.view(), keys, d_query.view(), rows, seen, p.features, false);
        Strided target = part(gradients[0]);
        for (int64_t row = 0; row < rows; ++row) {
          copy_row(d_query.view().row(row), target.row(row), p.features, p.scale);
        }
        block.pack(queries, rows);
        multiply(d_scores.view().transposed(), block, d_key.view(), seen, rows, p.features, true);
        block.pack(grads, rows);
        multiply(weights.view().transposed(), block, d_value.view(), seen, rows, p.features, true);
      }
    }
    Strided of_keys = head_of(gradients[1], item, shared);
    Strided of_values = head_of(gradients[2], item, shared);
    for (int64_t key = 0; key < p.keys; ++key) {
      copy_row(d_key.view().row(key), of_keys.row(key), p.features, p.scale);
      copy_row(d_value.view().row(key), of_values.row(key), p.features, 1);
    }
  }
}

bool suits_aten(const Attention& call) {
  bool is_short = call.k.size(2) <= kMaxKeys && call.q.size(2) >= kMinQueries;
  return call.dropout == 0 && !(is_short && call.q.scalar_type() == c10::kFloat);
}

std::tuple<at::Tensor, at::Tensor> short_attention(const at::Tensor& q, const at::Tensor& k,
                                                   const at::Tensor& v,
                                                   const std::optional<at::Tensor>& mask,
                                                   const std::optional<at::Tensor>& seeds,
                                                   double dropout, double scale, bool causal) {
  return Attention{q, k, v, mask, seeds, dropout, scale, causal}.forward();
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> Attention::forward() const {
  if (suits_aten(*this)) {
    return at::_scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, causal, mask, scale);
  }
  at::Tensor y = at::empty_like(q), logs = at::empty(q.sizes().slice(0, 3), q.options());
  Problem p(*this);
  p.in_parallel([&](int64_t begin, int64_t end) { attend(p, *this, y, logs, begin, end); });
  return {y, logs};
}

std::vector<at::Tensor> Attention::backward(const at::Tensor& grad, const at::Tensor& y,
                                            const at::Tensor& log_total, bool of_scores) const {
  if (suits_aten(*this) && !of_scores) {
    auto [d_query, d_key, d_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, y, log_total, 0, causal, mask, scale);
    return {d_query, d_key, d_value};
  }
  std::vector gradients{at::empty_like(q), at::empty_like(k), at::empty_like(v)};
  if (of_scores) gradients.push_back(q.new_empty({q.size(0), q.size(1), q.size(2), k.size(2)}));
  Problem p(*this);
  p.in_parallel([&](int64_t begin, int64_t end) {
    attend_backward(p, *this, {grad, y, log_total}, gradients, begin, end);
  });
  return gradients;
}

// Only programs call it, with shapes that `_lowering/platforms/cpu/attention.py` has checked.
TORCH_LIBRARY_FRAGMENT(xlaplugin, m) { m.def("short_attention", short_attention); }

}  // namespace xlaplugin
