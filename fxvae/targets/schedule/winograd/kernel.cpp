// A Winograd convolution in float32, for any form and any sizes.
//
// The tiles go through three phases, a strip at a time: spread, multiply, combine. Each output is
// summed in one order, whatever the strip and the number of threads.
//
// The transforms mix all inputs of a tile, so one NaN, infinity or overflow would reach all of its
// outputs. Such a tile is marked as spoilt, and gets only its bias and addend.
// spoilt.py adds the rest.

#include <torch/csrc/inductor/cpp_prefix.h>

#include <ATen/cpu/vec/vec.h>
#include <Python.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

namespace {

using Vector = at::vec::Vectorized<float>;
constexpr int LANES = Vector::size();
// The products that stay in registers, as tiles times vectors. AVX2 has half as many registers.
constexpr int BLOCK_TILES = 6, BLOCK_VECTORS = LANES == 8 ? 2 : 4;
// The batch, and three spatial dims.
constexpr int AXES = 4;
constexpr int MOST_TERMS = 8;

// `describe` in __init__.py writes these two, field by field.
struct Axis {
  int64_t tiles, step, reads, first_input, inputs, makes, first_output, outputs;
  int64_t input_stride, output_stride, addend_stride;
};
struct Layer {
  Axis axes[AXES];
  int64_t input_channels, output_channels, products, panels, depth, panel_width;
  int64_t strip, spread_sums, combine_sums, rows;
};

// rows[to] = the sum of factors[i] * rows[from[i]]. sums.py says which row is which.
struct Sum {
  int32_t to, terms, from[MOST_TERMS];
  float factors[MOST_TERMS];
};

template <int Terms>
void add_up(const Sum& sum, float* const* rows, int64_t width) {
  const float* from[Terms];
  Vector factors[Terms];
  for (int i = 0; i < Terms; ++i) {
    from[i] = rows[sum.from[i]];
    factors[i] = Vector(sum.factors[i]);
  }
  float* to = rows[sum.to];
  auto add = [&](int64_t at, auto... count) {
    Vector total = factors[0] * Vector::loadu(from[0] + at, count...);
#pragma GCC unroll 8
    for (int i = 1; i < Terms; ++i)
      total = at::vec::fmadd(factors[i], Vector::loadu(from[i] + at, count...), total);
    total.store(to + at, count...);
  };
  int64_t at = 0;
  for (; at + LANES <= width; at += LANES) add(at);
  if (at < width) add(at, width - at);
}

template <int... I>
constexpr auto adders(std::integer_sequence<int, I...>) {
  return std::array{add_up<I + 1>...};
}

void add_all(const Sum* sums, int64_t count, float* const* rows, int64_t width) {
  static constexpr auto by_terms = adders(std::make_integer_sequence<int, MOST_TERMS>());
  for (const Sum* sum = sums; sum < sums + count; ++sum) by_terms[sum->terms - 1](*sum, rows, width);
}

// Points `rows` at the pixels that one tile reads or writes, and returns the row after those.
template <bool IsOutput>
float** point_at_tile(const Layer& layer, int64_t tile, int64_t Axis::*stride, const float* tensor,
                      float* outside, float** rows) {
  int64_t count = 1;
  rows[0] = const_cast<float*>(tensor);
  for (int dim = AXES - 1; dim >= 0; --dim) {
    const Axis& axis = layer.axes[dim];
    const int64_t place = tile % axis.tiles;
    const int64_t first = IsOutput ? axis.first_output + place * axis.makes
                                   : axis.first_input + place * axis.step;
    const int64_t span = IsOutput ? axis.makes : axis.reads;
    const int64_t size = IsOutput ? axis.outputs : axis.inputs;
    for (int64_t i = span - 1; i >= 0; --i) {
      const bool is_inside = 0 <= first + i && first + i < size;
      for (int64_t j = 0; j < count; ++j) {
        const bool is_pixel = is_inside && rows[j] != outside;
        rows[i * count + j] = is_pixel ? rows[j] + (first + i) * (axis.*stride) : outside;
      }
    }
    count *= span;
    tile /= axis.tiles;
  }
  return rows + count;
}

// A block of products. Meanwhile it prefetches from `ahead`, which moves on by `pace` floats a term.
template <int Tiles, int Vectors>
void multiply_block(const Layer& layer, const float* operands, const float* weights,
                    float* products, const float* ahead, int64_t pace) {
  const int64_t depth = layer.depth, width = layer.panel_width, channels = layer.panels * width;
  Vector totals[Tiles * Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Tiles * Vectors; ++i) totals[i] = Vector(0.f);
#pragma GCC unroll 4
  for (int64_t term = 0; term < depth; ++term, weights += width, ahead += pace) {
    __builtin_prefetch(ahead, 0, 2);
    Vector row[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) row[v] = Vector::loadu(weights + v * LANES);
#pragma GCC unroll 6
    for (int t = 0; t < Tiles; ++t) {
      const Vector operand(operands[t * depth + term]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        totals[t * Vectors + v] = at::vec::fmadd(operand, row[v], totals[t * Vectors + v]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < Tiles * Vectors; ++i)
    totals[i].store(products + i / Vectors * channels + i % Vectors * LANES);
}

template <int... I>
constexpr auto multipliers(std::integer_sequence<int, I...>) {
  return std::array{multiply_block<I / BLOCK_VECTORS + 1, I % BLOCK_VECTORS + 1>...};
}

// Weights outgrow the caches. So the next panel is fetched evenly while this one is multiplied.
void multiply_panel(const Layer& layer, int64_t tiles, const float* operands, const float* panel,
                    float* products) {
  static constexpr auto by_size =
      multipliers(std::make_integer_sequence<int, BLOCK_TILES * BLOCK_VECTORS>());
  const int64_t depth = layer.depth, width = layer.panel_width, vectors = width / LANES;
  const int64_t blocks = (tiles + BLOCK_TILES - 1) / BLOCK_TILES * ((vectors - 1) / BLOCK_VECTORS + 1);
  const int64_t pace = (width + blocks - 1) / blocks;
  const float* ahead = panel + depth * width;
  for (int64_t t = 0; t < tiles; t += BLOCK_TILES) {
    for (int64_t v = 0; v < vectors; v += BLOCK_VECTORS, ahead += depth * pace) {
      const int64_t rows = std::min<int64_t>(BLOCK_TILES, tiles - t);
      const int64_t columns = std::min<int64_t>(BLOCK_VECTORS, vectors - v);
      by_size[(rows - 1) * BLOCK_VECTORS + columns - 1](
          layer, operands + t * depth, panel + v * LANES,
          products + t * layer.panels * width + v * LANES, ahead, pace);
    }
  }
}

// Whether the squares of a tile's products have a finite sum. Then each is below 2^64, and combining
// them cannot overflow either. An operand that is not finite leaves no product of its row finite.
bool are_tame(float* const* products, int64_t count, int64_t channels) {
  Vector total(0.f);
  for (int64_t p = 0; p < count; ++p) {
    Vector squares(0.f);  // One for each row, so that the rows need not wait for each other.
    for (int64_t at = 0; at < channels; at += LANES) {
      const Vector product = Vector::loadu(products[p] + at);
      squares = at::vec::fmadd(product, product, squares);
    }
    total = total + squares;
  }
  float lanes[LANES];
  total.store(lanes);
  return std::all_of(lanes, lanes + LANES, [](float lane) { return std::isfinite(lane); });
}

// What each thread runs.
void convolve(const Layer& layer, const Sum* sums, const float* input, const float* weights,
              const float* bias, const float* addend, float* output, float* workspace,
              uint8_t* spoilt) {
  const int64_t depth = layer.depth, channels = layer.panels * layer.panel_width;
  float* operands = workspace;
  float* products = workspace + layer.products * layer.strip * depth;
  int64_t tiles = 1;
  for (const Axis& axis : layer.axes) tiles *= axis.tiles;
  const int64_t strips = (tiles + layer.strip - 1) / layer.strip;

  // A row of zeros, one for what is not kept, and those for partial sums.
  const int64_t row_vectors = (std::max(layer.input_channels, channels) + LANES - 1) / LANES;
  std::vector<Vector> own((2 + layer.rows) * row_vectors, Vector(0.f));
  auto own_row = [&](int64_t i) { return reinterpret_cast<float*>(&own[i * row_vectors]); };
  float *zeros = own_row(0), *sink = own_row(1);
  std::vector<float*> table(layer.rows + 1 + 3 * layer.products * depth / layer.input_channels);
  for (int64_t i = 0; i < layer.rows; ++i) table[i] = own_row(2 + i);

  for (int64_t strip = 0; strip < strips; ++strip) {
    const int64_t start = tiles * strip / strips, count = tiles * (strip + 1) / strips - start;
#pragma omp for
    for (int64_t t = 0; t < count; ++t) {
      float** row = &table[layer.rows];
      row = point_at_tile<false>(layer, start + t, &Axis::input_stride, input, zeros, row);
      for (int64_t p = 0; p < layer.products; ++p)
        for (int64_t at = 0; at < depth; at += layer.input_channels)
          *row++ = operands + (p * count + t) * depth + at;
      add_all(sums, layer.spread_sums, table.data(), layer.input_channels);
    }
#pragma omp for
    for (int64_t i = 0; i < layer.products * layer.panels; ++i) {
      const int64_t first = i / layer.panels * count, column = i % layer.panels * layer.panel_width;
      multiply_panel(layer, count, operands + first * depth, weights + i * depth * layer.panel_width,
                     products + first * channels + column);
    }
#pragma omp for
    for (int64_t t = 0; t < count; ++t) {
      float** row = &table[layer.rows];
      for (int64_t p = 0; p < layer.products; ++p) *row++ = products + (p * count + t) * channels;
      if (!are_tame(row - layer.products, layer.products, channels)) {
        spoilt[start + t] = 1;
        std::fill(row - layer.products, row, zeros);
      }
      row = point_at_tile<true>(layer, start + t, &Axis::output_stride, output, sink, row);
      *row++ = const_cast<float*>(bias);
      point_at_tile<true>(layer, start + t, &Axis::addend_stride, addend, zeros, row);
      add_all(sums + layer.spread_sums, layer.combine_sums, table.data(), layer.output_channels);
    }
  }
}

}  // namespace

extern "C" void kernel(const int64_t* layer, const uint8_t* sums, const float* input,
                       const float* weights, const float* bias, const float* addend, float* output,
                       float* workspace, uint8_t* spoilt) {
  Py_BEGIN_ALLOW_THREADS
#pragma omp parallel
  convolve(*reinterpret_cast<const Layer*>(layer), reinterpret_cast<const Sum*>(sums), input,
           weights, bias, addend, output, workspace, spoilt);
  Py_END_ALLOW_THREADS
}
