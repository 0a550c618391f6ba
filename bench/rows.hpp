#pragma once

#include <vector>

#include "rig.hpp"
#include "stream_rig.hpp"

namespace dp::bench {

// Each adds its benchmarks. The rig and the models outlive the table's run.
void add_flatten_rows(Table& table, const std::vector<Model>& models);
void add_kernel_rows(Table& table);
void add_host_rows(Table& table, Rig& rig, const std::vector<Model>& models);
void add_nccl_rows(Table& table, Rig& rig, const std::vector<Model>& models);
void add_shim_rows(Table& table, Rig& rig, const std::vector<Model>& models);
void add_operation_rows(Table& table, Rig& rig);
void add_safety_rows(Table& table, Rig& rig, const std::vector<Model>& models);
void add_construction_rows(Table& table, Rig& rig);
void add_fallback_rows(Table& table, Rig& rig);
void add_stream_rows(Table& table, Rig& shared, StreamRig& rig);
void add_overlap_rows(Table& table, StreamRig& rig);
void add_training_rows(Table& table, StreamRig& rig);
/// Their baseline is right only with an NCCL that nccl_without_p2p.py has made.
void add_stream_host_rows(Table& table, Rig& shared, StreamRig& rig);

}  // namespace dp::bench
