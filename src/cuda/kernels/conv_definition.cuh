// A zero weight that a kernel has added turns an infinite or NaN input into a NaN that does not belong there. Such
// kernels compute each NaN again, from the definition.
#pragma once

#include "cuda/kernels/conv_form.hpp"
#include "cuda/kernels/elements.cuh"

namespace fusium::cuda {

template <class T>
FUSIUM_DEVICE Accumulator<T> by_definition(const ConvOutput& output, const Pixel& pixel, int output_channel) {
  const ConvForm& form = output.form;
  int real_group = output_channel;
  const int channel = form.real_out.take(real_group);
  Accumulator<T> sum = 0;
#pragma unroll 1
  for (int tap = form.real[0].taps * form.real[1].taps * form.real[2].taps - 1; tap >= 0 && sum == sum; --tap) {
    const T* x = static_cast<const T*>(output.x.data) + pixel.at[0] * output.x.strides[0] +
                 real_group * form.real_in.value * output.x.strides[4];
    const T* weight = static_cast<const T*>(output.weight.data) + real_group * output.weight.strides[0] +
                      channel * output.weight.strides[1];
    bool inside = true;
    FUSIUM_UNROLL
    for (int axis = 2, rest = tap; axis >= 0; rest /= form.real[axis--].taps) {
      const ConvAxis& a = form.real[axis];
      const int input = form.transposed ? a.transposed_source(pixel.at[1 + axis], rest % a.taps)
                                        : a.source(pixel.at[1 + axis], rest % a.taps);
      inside = inside && a.has(input);
      x += input * output.x.strides[1 + axis];
      weight += rest % a.taps * output.weight.strides[2 + axis];
    }
#pragma unroll 1
    for (int c = 0; inside && c < form.real_in.value; ++c)
      sum += widen(x[c * output.x.strides[4]]) * widen(weight[c * output.weight.strides[5]]);
  }
  return sum;
}

}  // namespace fusium::cuda
