// A Winograd convolution in float32, for any form and any sizes. It is compiled after vector.h and
// the structs that transforms.py writes.
//
// The tiles go through three phases, a strip at a time: spread, multiply, combine. Each result is
// summed in one order, whatever the strip and the number of threads.
//
// The transforms mix all inputs of a tile, so one NaN, infinity or overflow would reach all of its
// outputs. Such a tile is marked as spoilt, and gets only its bias and addend.
// spoilt.py adds the rest.

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

namespace {

// The floats in a cache line, and the output channels in a panel of weights.
constexpr int LINE = 16, PANEL = 16;
// The products that stay in registers. They fill 12 of AVX2's 16, and 24 of AVX-512's or NEON's 32.
constexpr int BLOCK_TILES = 6, BLOCK_PANELS = LANES == 16 ? 4 : 1;
// The batch, and three spatial dims.
constexpr int AXES = 4;

// `describe` in __init__.py writes these, field by field. The tables follow the layer.
struct Axis {
  int64_t tiles, step, reads, first_input, inputs, makes, first_output, outputs;
  int64_t input_stride, output_stride, addend_stride;
};
struct Layer {
  Axis axes[AXES];
  int64_t input_channels, output_channels, products, panels, depth;
  int64_t pictures, strip, floats_per_tile, has_bias, has_addend, has_moments;
  int64_t spreads, combines, reads, makes;
};
struct Line {
  int64_t transform, first, step, is_first;
};

struct Tensors {
  const float *input, *weights, *bias, *addend;
  float *output, *workspace;
  // For each picture of the batch, three rows of whole panels, as `measure` has for a tile.
  double* moments;
  uint8_t* spoilt;
};

// Into the second level of the cache. Any address will do, also one outside the tensors.
INLINE void prefetch(const float* address) { __builtin_prefetch(address, 0, 2); }

// Transforms one line of a tile's operands: from `sources` if there are any, and else in place.
// Meanwhile it prefetches for the next tile, whose inputs or operands lie `ahead` floats on.
template <typename Transform>
void spread_line(const float* const* sources, float* tile, const int64_t* offsets, int64_t step,
                 int64_t width, int64_t ahead) {
  constexpr int COUNT = Transform::INPUTS;
  const float* from[COUNT];
  float* to[COUNT];
  for (int i = 0; i < COUNT; ++i) {
    to[i] = tile + offsets[i * step];
    from[i] = sources ? sources[i * step] : to[i];
  }
  for_vectors(width, [&](int64_t at, int64_t count) __attribute__((always_inline)) {
    Vector x[COUNT], y[COUNT];
#pragma GCC unroll 16
    for (int i = 0; i < COUNT; ++i) x[i] = load(from[i] + at, count);
    if (at % LINE == 0) {
#pragma GCC unroll 16
      for (int i = 0; i < COUNT; ++i) prefetch(from[i] + at + ahead);
    }
    Transform::apply(x, y);
#pragma GCC unroll 16
    for (int i = 0; i < COUNT; ++i) store(to[i] + at, y[i], count);
  });
}

// Transforms one line of whole vectors in place. Returns the sum of the squares of its results.
template <typename Transform>
Vector combine_line(float* row, int64_t step, int64_t width) {
  Vector total{};
  for (float* end = row + width; row < end; row += LANES) {
    Vector x[Transform::INPUTS], y[Transform::OUTPUTS], squares{};
#pragma GCC unroll 16
    for (int i = 0; i < Transform::INPUTS; ++i) x[i] = load(row + i * step);
    Transform::apply(x, y);
#pragma GCC unroll 16
    for (int i = 0; i < Transform::OUTPUTS; ++i) {
      store(row + i * step, y[i]);
      squares = multiply_add(y[i], y[i], squares);
    }
    total += squares;
  }
  return total;
}

template <typename... Transforms>
constexpr std::array SPREAD_LINE{spread_line<Transforms>...};
template <typename... Transforms>
constexpr std::array COMBINE_LINE{combine_line<Transforms>...};

// A block of products, whose tiles lie `stride` apart. Meanwhile it prefetches from `ahead`, which
// moves on by `pace` floats a term.
template <int Tiles, int Panels>
void multiply_block(const float* operands, const float* weights, float* products, int64_t depth,
                    int64_t stride, const float* ahead, int64_t pace) {
  constexpr int VECTORS = Panels * PANEL / LANES;
  Vector totals[Tiles][VECTORS] = {};
#pragma GCC unroll 4
  for (int64_t term = 0; term < depth; ++term, ++operands, weights += PANEL, ahead += pace) {
    prefetch(ahead);
    Vector row[VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v)
      row[v] = load(weights + v * LANES / PANEL * depth * PANEL + v * LANES % PANEL);
#pragma GCC unroll 6
    for (int t = 0; t < Tiles; ++t) {
      const Vector operand = splat(operands[t * stride]);
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) totals[t][v] = multiply_add(operand, row[v], totals[t][v]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < Tiles * VECTORS; ++i)
    store(products + i / VECTORS * stride + i % VECTORS * LANES, totals[i / VECTORS][i % VECTORS]);
}

template <int... I>
constexpr auto multipliers(std::integer_sequence<int, I...>) {
  return std::array{multiply_block<I / BLOCK_PANELS + 1, I % BLOCK_PANELS + 1>...};
}
constexpr auto MULTIPLY_BLOCK =
    multipliers(std::make_integer_sequence<int, BLOCK_TILES * BLOCK_PANELS>());

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// One thread's part of a convolution.
class Convolution {
 public:
  Convolution(const Layer& layer, const Tensors& tensors)
      : layer(layer),
        tensors(tensors),
        spreads(reinterpret_cast<const Line*>(&layer + 1)),
        combines(spreads + layer.spreads),
        operand_offsets(reinterpret_cast<const int64_t*>(combines + layer.combines)),
        product_operands(operand_offsets + layer.reads),
        output_offsets(product_operands + layer.products),
        channels(layer.panels * PANEL),
        zeros(std::max(layer.input_channels, channels)),
        inputs(layer.reads),
        outputs(layer.makes),
        addends(layer.makes) {}

  void run() {
    int64_t tiles = 1;
    for (const Axis& axis : layer.axes) tiles *= axis.tiles;
    // Strips are about equal, and all but the last have whole blocks.
    const int64_t unit = layer.strip < std::min<int64_t>(tiles, BLOCK_TILES) ? 1 : BLOCK_TILES;
    const int64_t units = ceil_div(tiles, unit);
    const int64_t strips = layer.strip < tiles ? ceil_div(units, layer.strip / unit) : 1;
    const int64_t groups = ceil_div(layer.panels, BLOCK_PANELS);
    for (int64_t strip = 0; strip < strips; ++strip) {
      const int64_t start = units * strip / strips * unit;
      const int64_t count = std::min(units * (strip + 1) / strips * unit, tiles) - start;
#pragma omp for schedule(static)
      for (int64_t t = 0; t < count; ++t) spread(start + t, operands_of(t));
#pragma omp for schedule(static)
      for (int64_t i = 0; i < layer.products * groups; ++i)
        multiply(i / groups, i % groups * BLOCK_PANELS, count);
#pragma omp for schedule(static)
      for (int64_t t = 0; t < count; ++t) combine(start + t, products_of(t));
      if (layer.has_moments) {
#pragma omp for schedule(static) nowait
        for (int64_t at = 0; at < layer.output_channels; at += LANES)
          merge_moments(start, count, tiles / layer.pictures, at);
      }
    }
  }

 private:
  // A tile's part of the workspace has its products, and then its operands.
  float* products_of(int64_t t) const { return tensors.workspace + t * layer.floats_per_tile; }
  float* operands_of(int64_t t) const { return products_of(t) + layer.products * channels; }

  // Points `rows` at the pixels that a tile reads or writes, or at `outside`.
  template <bool IsOutput, typename Row>
  void point_at(int64_t tile, Row tensor, int64_t Axis::*stride, Row outside, Row* rows) const {
    int64_t count = 1;
    rows[0] = tensor;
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
  }

  void spread(int64_t tile, float* operands) {
    point_at<false, const float*>(tile, tensors.input, &Axis::input_stride, zeros.data(),
                                  inputs.data());
    const Axis& columns = layer.axes[AXES - 1];
    for (const Line* line = spreads; line < spreads + layer.spreads; ++line) {
      const float* const* sources = line->is_first ? &inputs[line->first] : nullptr;
      const int64_t ahead = sources ? columns.step * columns.input_stride : layer.floats_per_tile;
      SPREAD_LINE<SPREADS>[line->transform](sources, operands, operand_offsets + line->first,
                                            line->step, layer.input_channels, ahead);
    }
  }

  // One product of all tiles of the strip, for the panels from `panel` that fit in a block.
  void multiply(int64_t product, int64_t panel, int64_t tiles) const {
    const int64_t depth = layer.depth, stride = layer.floats_per_tile;
    const int64_t panels = std::min<int64_t>(BLOCK_PANELS, layer.panels - panel);
    const float* weights = tensors.weights + (product * layer.panels + panel) * depth * PANEL;
    const float* operands = operands_of(0) + product_operands[product];
    float* products = products_of(0) + product * channels + panel * PANEL;

    // Nothing that this reads is in a core's own caches. So it fetches meanwhile the next weights,
    // and its share of the next product's operands.
    const int64_t blocks = ceil_div(tiles, BLOCK_TILES), pace = ceil_div(panels * PANEL, blocks);
    const float* ahead = weights + panels * depth * PANEL;
    const float* next = operands_of(0) + product_operands[(product + 1) % layer.products];
    const int64_t lines = ceil_div(depth, LINE);
    const int64_t first = lines * panel / layer.panels, last = lines * (panel + panels) / layer.panels;
    for (int64_t block = 0; block < blocks; ++block, ahead += depth * pace) {
      const int64_t start = tiles * block / blocks, stop = tiles * (block + 1) / blocks;
      for (int64_t t = start; t < stop; ++t)
        for (int64_t line = first; line < last; ++line) prefetch(next + t * stride + line * LINE);
      MULTIPLY_BLOCK[(stop - start - 1) * BLOCK_PANELS + panels - 1](
          operands + start * stride, weights, products + start * stride, depth, stride, ahead, pace);
    }
  }

  void combine(int64_t tile, float* products) {
    Vector squares{};
    for (const Line* line = combines; line < combines + layer.combines; ++line)
      squares += COMBINE_LINE<COMBINES>[line->transform](products + line->first * channels,
                                                         line->step * channels, channels);
    // Whatever is not finite in an operand or a product reaches some result.
    float total = 0;
    for (int lane = 0; lane < LANES; ++lane) total += squares[lane];
    const bool is_spoilt = tensors.spoilt[tile] = !std::isfinite(total);

    const float* bias = layer.has_bias ? tensors.bias : zeros.data();
    point_at<true, float*>(tile, tensors.output, &Axis::output_stride, nullptr, outputs.data());
    point_at<true, const float*>(tile, tensors.addend, &Axis::addend_stride, nullptr, addends.data());
    int64_t pixels = 0;
    for (int64_t i = 0; i < layer.makes; ++i) {
      float* output = outputs[i];
      if (!output) continue;
      const float* result = is_spoilt ? zeros.data() : products + output_offsets[i];
      const float* addend = layer.has_addend ? addends[i] : zeros.data();
      for_vectors(layer.output_channels, [=](int64_t at, int64_t count) {
        const Vector biased = load(result + at) + load(bias + at, count);
        store(output + at, biased + load(addend + at, count), count);
      });
      outputs[pixels++] = output;
    }
    if (layer.has_moments) measure(pixels, products);
  }

  // Writes three rows for the first `pixels` outputs: their number, their mean, and the sum of their
  // squared deviations. It sums offsets from one of them, so that a large mean does not cancel.
  void measure(int64_t pixels, float* rows) const {
    const float* const* from = outputs.data();
    for_vectors(layer.output_channels, [&](int64_t at, int64_t count) {
      const Vector pivot = load(from[0] + at, count);
      Vector sum{}, squares{};
      for (int64_t i = 1; i < pixels; ++i) {
        const Vector offset = load(from[i] + at, count) - pivot;
        sum += offset;
        squares = multiply_add(offset, offset, squares);
      }
      const Vector mean = sum / float(pixels);
      store(rows + at, splat(pixels));
      store(rows + channels + at, pivot + mean);
      store(rows + 2 * channels + at, squares - sum * mean);
    });
  }

  // Adds one vector of a strip's moments to those of their pictures, by Chan's update.
  void merge_moments(int64_t start, int64_t tiles, int64_t tiles_per_picture, int64_t at) const {
    typedef double Wide __attribute__((vector_size(LANES * sizeof(double)), aligned(8)));
    for (int64_t t = 0; t < tiles; ++t) {
      double* totals = tensors.moments + (start + t) / tiles_per_picture * 3 * channels + at;
      Wide& count = *reinterpret_cast<Wide*>(totals);
      Wide& mean = *reinterpret_cast<Wide*>(totals + channels);
      Wide& squares = *reinterpret_cast<Wide*>(totals + 2 * channels);
      Wide own[3];
      for (int row = 0; row < 3; ++row)
        own[row] = __builtin_convertvector(load(products_of(t) + row * channels + at), Wide);
      const Wide offset = own[1] - mean, shift = offset * own[0] / (count + own[0]);
      squares += own[2] + offset * shift * count;
      mean += shift;
      count += own[0];
    }
  }

  const Layer& layer;
  const Tensors tensors;
  const Line *const spreads, *const combines;
  // In floats, from a tile's first operand or product.
  const int64_t *const operand_offsets, *const product_operands, *const output_offsets;
  // Those of the output, in whole panels.
  const int64_t channels;
  const std::vector<float> zeros;
  std::vector<const float*> inputs;
  std::vector<float*> outputs;
  std::vector<const float*> addends;
};

}  // namespace

extern "C" void convolve(const int64_t* layer, const float* input, const float* weights,
                         const float* bias, const float* addend, float* output, float* workspace,
                         double* moments, uint8_t* spoilt) {
  const Tensors tensors{input, weights, bias, addend, output, workspace, moments, spoilt};
#pragma omp parallel
  Convolution(*reinterpret_cast<const Layer*>(layer), tensors).run();
}
