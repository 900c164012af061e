// A layer's weights in the order in which the kernels read them; see PackedLayer.
#pragma once

#include "cpu/arrays.h"
#include "cpu/kernels.h"

namespace advmimo::cpu {

void pack_forward(const Layer& layer, int block, Arrays& arrays, PackedLayer& packed);
void pack_backward(const Layer& layer, int block, Arrays& arrays, PackedLayer& packed);
void pack_coarse_forward(const Layer& layer, int block, Arrays& arrays, PackedLayer& packed);
void pack_coarse_backward(const Layer& layer, int block, Arrays& arrays, PackedLayer& packed);
// For the sparse products, where a ReLU comes before the layer, or after it.
void pack_forward_panels(const Layer& layer, int lanes, Arrays& arrays, PackedLayer& packed);
void pack_backward_panels(const Layer& layer, int lanes, Arrays& arrays, PackedLayer& packed);

}  // namespace advmimo::cpu
