// What Python calls. kernel.cpp needs no header of torch's or Python's, so tests can build it alone.

#include <torch/csrc/inductor/cpp_prefix.h>

#include <Python.h>

extern "C" void kernel(const int64_t* layer, const float* input, const float* weights,
                       const float* bias, const float* addend, float* output, float* workspace,
                       double* moments, uint8_t* spoilt) {
  Py_BEGIN_ALLOW_THREADS
  convolve(layer, input, weights, bias, addend, output, workspace, moments, spoilt);
  Py_END_ALLOW_THREADS
}
