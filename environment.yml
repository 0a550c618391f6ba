# What ./dev installs into .deps/env when micromamba, mamba or conda is present.
name: dp
channels:
  - conda-forge
  - nodefaults
dependencies:
  - benchmark 1.9.*
  # A static library that links against GCC 12's libstdc++. Later builds need GCC 14's, which
  # would then have to travel with the test program.
  - catch2 3.6.*
  - ccache
  - cli11 2.*
  - cmake
  - cuda-nvml-dev
  - dlpack 1.*
  - ms-gsl 4.*
  - ninja
  - nlohmann_json 3.*
