// Float32 attention over a few hundred keys. ATen's kernel takes those as one block, so it computes
// all that a causal mask hides, and its BLAS packs the keys again for every few queries.
//
// Here 16 queries lie side by side in two vectors. Keys and values are then read where they are,
// and the softmax needs no sum across lanes.
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <torch/library.h>

#include <cmath>

#include "kernels/interleaving.h"
#include "kernels/zero_rows.h"

namespace xlaplugin {
namespace {

constexpr int64_t kQueries = 2 * kLanes;
constexpr int64_t kTermsInASum = 64;  // A longer one would round worse than a BLAS does.

// Rows of two vectors.
struct Pairs {
  float* first;
  int64_t pitch, second = kLanes;

  XLA_INLINED Lanes& at(int64_t row, int half) const {
    return lanes(first + row * pitch + half * second);
  }
};

// Single numbers, by row and term.
struct Weights {
  const float* first;
  int64_t pitch, term_pitch;
};

template <int kRows>
XLA_INLINED void weigh_rows(Weights a, Pairs b, int64_t terms, Pairs to, int64_t row, bool adds) {
  Lanes sums[2 * kRows] = {};
  const float* weights = a.first + row * a.pitch;
  for (int64_t term = 0; term < terms; ++term, weights += a.term_pitch) {
    Lanes pair[] = {b.at(term, 0), b.at(term, 1)};
#pragma GCC unroll 12
    for (int i = 0; i < 2 * kRows; ++i) sums[i] += weights[i / 2 * a.pitch] * pair[i % 2];
  }
#pragma GCC unroll 12
  for (int i = 0; i < 2 * kRows; ++i) {
    Lanes& sum = to.at(row + i / 2, i % 2);
    sum = adds ? sum + sums[i] : sums[i];
  }
}

// So many `rows` of `to` become, or grow by, those of `a @ b`.
XLA_VECTORISED void weigh(Weights a, Pairs b, int64_t terms, Pairs to, int64_t rows, bool adds) {
  for (; terms > 0; terms -= kTermsInASum, adds = true) {
    int64_t row = 0, count = std::min(terms, kTermsInASum);
    for (; row + 6 <= rows && row + 8 != rows; row += 6) weigh_rows<6>(a, b, count, to, row, adds);
    for (; row + 4 <= rows; row += 4) weigh_rows<4>(a, b, count, to, row, adds);
    for (; row < rows; ++row) weigh_rows<1>(a, b, count, to, row, adds);
    a.first += count * a.term_pitch;
    b.first += count * b.pitch;
  }
}

// From -87 to 88 it is within a unit of the last place. Less gives 0, and NaN stays.
XLA_INLINED void exponentiate(Lanes& x) {
  using Integers = decltype(x < x);
  constexpr float kRounder =
      0x1.8p23f;  // Its sum with a number has that, rounded, in its last bits.
  Lanes shifted = x * 1.44269504f + kRounder, twos = shifted - kRounder;
  Lanes rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts.
  Lanes series = rest * (1.f / 5040) + 1.f / 720;
#pragma GCC unroll 6
  for (float factor : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = series * rest + factor;
  auto power = reinterpret_cast<Lanes>((reinterpret_cast<Integers>(shifted) + 127) << 23);
  x = x < -87.f ? 0.f : series * power;
}

// Of one head.
struct Positions {
  Positions(const at::Tensor& x, int64_t item, int64_t head, int64_t from = 0)
      : first(x.data_ptr<float>() + item * x.stride(0) + head * x.stride(1) + from * x.stride(2)),
        pitch(x.stride(2)) {}

  Weights by_position() const { return {first, pitch, 1}; }
  Weights by_feature() const { return {first, 1, pitch}; }

  float* first;
  int64_t pitch;
};

// Up to 16 queries of one head, and the keys that they may see.
struct Queries {
  int64_t item, head, key_head, from, count, keys, features;
  bool causal;
  float scale;

  Positions own(const at::Tensor& x) const { return {x, item, head, from}; }
  Positions seen(const at::Tensor& x) const { return {x, item, key_head}; }

  // With a row for each feature. Lanes that have no query get a copy of one.
  XLA_INLINED Pairs across(Positions x, float* memory) const {
    for (int64_t half = 0; half < 2; ++half) {
      int64_t start = std::min(half * kLanes, count - 1);
      interleave(x.first + start * x.pitch, x.pitch, count - start, features,
                 memory + half * features * kLanes);
    }
    return {memory, kLanes, features * kLanes};
  }

  XLA_INLINED void put(Pairs x, Positions to) const {
    for (int64_t start = 0; start < count; start += kLanes) {
      deinterleave(x.first + start * features, features, count - start, to.pitch,
                   to.first + start * to.pitch);
    }
  }

  // With a row for each key, and not yet scaled.
  XLA_INLINED void score(Pairs q, Positions k, Pairs scores) const {
    weigh(k.by_position(), q, features, scores, keys, false);
  }

  XLA_INLINED void scale_and_mask(Lanes& scores, int64_t key, int half) const {
    scores *= scale;
    if (int64_t hidden = key - from - half * kLanes; causal && hidden > 0) {
      scores = Lanes{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<float>(hidden) ? -INFINITY : scores;
    }
  }
};

template <typename Work>
void for_all_queries(const at::Tensor& q, const at::Tensor& k, bool causal, double scale,
                     const Work& work) {
  const int64_t heads = q.size(1), group = heads / k.size(1), length = q.size(2);
  std::vector<float> memory(2 * kQueries * (k.size(2) + 2 * q.size(3)));
  for (int64_t item = 0; item < q.size(0); ++item) {
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t from = 0; from < length; from += kQueries) {
        int64_t count = std::min(kQueries, length - from), keys = causal ? from + count : k.size(2);
        work({item, head, head / group, from, count, keys, q.size(3), causal,
              static_cast<float>(scale)},
             memory.data());
      }
    }
  }
}

XLA_VECTORISED void attend(const Queries some, Positions q, Positions k, Positions v, Positions y,
                           float* log_totals, float* memory) {
  const Pairs mixed = some.across(q, memory), weights{memory + kQueries * some.features, kQueries};
  some.score(mixed, k, weights);
  Lanes totals[2] = {};
  for (int half = 0; half < 2; ++half) {
    Lanes top = Lanes{} - INFINITY, total{};
    for (int64_t key = 0; key < some.keys; ++key) {
      Lanes& score = weights.at(key, half);
      some.scale_and_mask(score, key, half);
      top = score > top ? score : top;
    }
    for (int64_t key = 0; key < some.keys;) {
      Lanes sum{};
      for (int64_t end = std::min(key + kQueries, some.keys); key < end; ++key) {
        Lanes weight = weights.at(key, half) - top;
        exponentiate(weight);
        sum += weights.at(key, half) = weight;
      }
      total += sum;
    }
    totals[half] = total;
    for (int64_t lane = 0; lane < std::min(kLanes, some.count - half * kLanes); ++lane) {
      log_totals[half * kLanes + lane] = top[lane] + std::log(total[lane]);
    }
  }
  weigh(v.by_feature(), weights, some.keys, mixed, some.features, false);
  for (int64_t i = 0; i < 2 * some.features; ++i) mixed.at(i / 2, i % 2) /= totals[i % 2];
  some.put(mixed, y);
}

struct Gradients {
  Positions of_y, of_q, of_k, of_v;
};

XLA_VECTORISED void attend_backward(const Queries some, Positions q, Positions k, Positions v,
                                    Positions y, const float* log_totals, const Gradients grads,
                                    float* memory) {
  const int64_t size = kQueries * some.features;
  const Pairs queries = some.across(q, memory), of_y = some.across(grads.of_y, memory + size),
              mixed = some.across(y, memory + 2 * size), weights{memory + 3 * size, kQueries},
              of_scores{weights.first + kQueries * some.keys, kQueries};
  some.score(queries, k, weights);
  some.score(of_y, v, of_scores);
  for (int half = 0; half < 2; ++half) {
    Lanes mean{}, log_total{};
    for (int64_t i = 0; i < some.features; ++i) mean += of_y.at(i, half) * mixed.at(i, half);
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      log_total[lane] = log_totals[std::min(half * kLanes + lane, some.count - 1)];
    }
    for (int64_t key = 0; key < some.keys; ++key) {
      Lanes weight = weights.at(key, half);
      some.scale_and_mask(weight, key, half);
      exponentiate(weight -= log_total);
      weights.at(key, half) = weight;
      of_scores.at(key, half) = weight * (of_scores.at(key, half) - mean) * some.scale;
    }
  }
  weigh(k.by_feature(), of_scores, some.keys, mixed, some.features, false);
  some.put(mixed, grads.of_q);
  // These two have their features side by side, and sum over the queries.
  for (int64_t i = 0; i < some.features; i += kQueries) {
    auto part = [&](Positions x) { return Pairs{x.first + i, x.pitch}; };
    weigh({of_scores.first, kQueries, 1}, part(q), some.count, part(grads.of_k), some.keys, true);
    weigh({weights.first, kQueries, 1}, part(grads.of_y), some.count, part(grads.of_v), some.keys,
          true);
  }
}

using Tensor = at::Tensor;

// What is not finite is computed again, so that it lands where eager's does. A tuple of references
// would dangle in a boxed call of torch 2.11.
std::tuple<Tensor, Tensor> short_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                           double, bool causal, const std::optional<Tensor>&,
                                           double scale, Tensor& y, Tensor& log_total) {
  for_all_queries(q, k, causal, scale, [&](const Queries& some, float* memory) {
    attend(some, some.own(q), some.seen(k), some.seen(v), some.own(y), some.own(log_total).first,
           memory);
  });
  if (are_finite({y})) return {y, log_total};
  auto theirs = at::_scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, causal, {}, scale);
  return {y.copy_(std::get<0>(theirs)), log_total.copy_(std::get<1>(theirs))};
}

std::tuple<Tensor, Tensor, Tensor> short_attention_backward(
    const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y,
    const Tensor& log_total, double, bool causal, const std::optional<Tensor>&, double scale,
    Tensor& of_q, Tensor& of_k, Tensor& of_v) {
  of_k.zero_();
  of_v.zero_();
  bool has_skipped = false;
  for_all_queries(q, k, causal, scale, [&](const Queries& some, float* memory) {
    Gradients grads{some.own(grad), some.own(of_q), some.seen(of_k), some.seen(of_v)};
    for (int64_t i = 0; i < some.count; ++i) {
      if (!is_zero(grads.of_y.first + i * grads.of_y.pitch, some.features)) {
        return attend_backward(some, some.own(q), some.seen(k), some.seen(v), some.own(y),
                               some.own(log_total).first, grads, memory);
      }
      std::fill_n(grads.of_q.first + i * grads.of_q.pitch, some.features, 0.f);
    }
    has_skipped = true;
  });
  if (are_finite({of_q, of_k, of_v}) && (!has_skipped || are_finite({q, k, v, y, log_total}))) {
    return {of_q, of_k, of_v};
  }
  auto [a, b, c] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      grad, q, k, v, y, log_total, 0, causal, {}, scale);
  return {of_q.copy_(a), of_k.copy_(b), of_v.copy_(c)};
}

}  // namespace

// Only programs call them, with the shapes that `_lowering/ops/attention.py` has checked. They have
// the arguments of ATen's, but take neither dropout nor a mask.
TORCH_LIBRARY_FRAGMENT(xlaplugin, m) {
  m.def(
      "short_attention(Tensor q, Tensor k, Tensor v, float dropout, bool causal, Tensor? mask, "
      "float scale, *, Tensor(a!) y, Tensor(b!) log_total) -> (Tensor(a!), Tensor(b!))",
      short_attention);
  m.def(
      "short_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor y, "
      "Tensor log_total, float dropout, bool causal, Tensor? mask, float scale, *, "
      "Tensor(a!) of_q, Tensor(b!) of_k, Tensor(c!) of_v) -> (Tensor(a!), Tensor(b!), Tensor(c!))",
      short_attention_backward);
}

}  // namespace xlaplugin
