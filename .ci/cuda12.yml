# The last toolkit for Maxwell, Pascal and Volta. CI compiles cuda/ with it.
name: dp-cuda12
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-cudart-dev 12.9.*
  - cuda-nvcc-impl 12.9.*
  - cuda-nvml-dev 12.9.*
