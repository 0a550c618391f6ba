#pragma once

// The LibTorch adapter. Link dp::torch; in C++ its names are in namespace dp.

#include "dp/torch/comm.hpp"
#include "dp/torch/data_parallel.hpp"
#include "dp/torch/replica.hpp"
#include "dp/torch/replicate.hpp"
#include "dp/torch/store.hpp"
