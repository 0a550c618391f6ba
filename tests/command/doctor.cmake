include("${CMAKE_CURRENT_LIST_DIR}/run.cmake")

dp(0 doctor --simulate gtx1080ti-x2 --json)
json(GET version 1)
json(GET simulated ON)
json(GET verified ON)
json(GET health healthy)
json(LENGTH findings 0)
json(GET facts/operations "all 7 .* staged, p2p, nccl")

dp(1 doctor --simulate k80-x4 --fault small-shm)
says(out "^Works.*simulated.* 1\\. warning: NCCL cannot start, and /dev/shm has only 64 MiB")
says(out "a guess: .* remedy: .*--shm-size=1g")

dp(1 doctor --simulate k80-x4 --devices 3,1,0 --fault peer-hang:1-3 --fault no-pinned --json)
json(GET verified ON)
json(GET findings/0/id peer-hang)
json(GET findings/0/setting DP_AVOID_LINKS=1-3)
json(GET findings/0/guess ON)
json(GET findings/1/id staging-pageable)
json(LENGTH links 6)

# Following the advice makes that finding go away.
set(ENV{DP_AVOID_LINKS} 1-3)
dp(0 doctor --simulate k80-x4 --devices 3,1,0 --fault peer-hang:1-3)
says(out "2 proved, 1 avoided")
# Further advice adds to it, even where the link is not among the GPUs in question.
dp(1 doctor --simulate k80-x4 --devices 0,2 --fault peer-wrong-page --json)
json(GET findings/0/setting DP_AVOID_LINKS=0-2,1-3)
unset(ENV{DP_AVOID_LINKS})

# NCCL's setting would leave a program's own peer copies on the bad link.
foreach(fault peer-corrupt:0-1 peer-hang:0-1)
  dp(1 doctor --simulate gtx1080ti-x2 --fault ${fault})
  says(out "IOMMU.*dp run -- PROGRAM.*NCCL_P2P_DISABLE=1 is not enough")
endforeach()

# The cause fits the kind of link.
foreach(fault peer-hang:0-1 peer-corrupt:0-1 nccl-hang nccl-corrupt)
  dp(1 doctor --simulate nvswitch-x8 --devices 0,1 --fault ${fault} --json)
  json(GET findings/0/cause ".*NVSwitch.*")
  string(JSON out GET "${out}" findings)
  lacks(out "IOMMU|ACS")
endforeach()
dp(0 topo --simulate nvswitch-x8 --devices 0,1 --fault peer-corrupt:0-1 --json)
json(GET links/0/reason ".*arrived changed, with no error")
dp(1 doctor --simulate gtx1080ti-x2 --peer-access none --fault nccl-hang)
says(out "These GPUs have no peer link")
dp(1 doctor --simulate gtx1080ti-x2 --fault peer-217)
says(out "error 217.*normal for most GeForce cards")
lacks(out "BAR1 (may|is)|too small")

# A fault that does nothing says so. One that strikes only in the child process does not.
dp(0 doctor --simulate gtx1080ti-x3 --fault peer-hang:0-2)
says(out "note: --fault peer-hang:0-2 had no effect, since that pair has no peer access")
dp(0 topo --simulate k80-x4 --devices 0,1 --fault peer-hang:0-1,peer-corrupt:2-3,oom@99 --json)
json(LENGTH notes 2)
json(GET notes/0 "--fault peer-corrupt:2-3 had no effect, since nothing went over such a link.")
json(GET notes/1 "--fault oom@99 had no effect.* from operation 99 on.")
dp(0 bench --mode processes --simulate gtx1080ti-x3 -e 1K --op reduce --json
   --fault peer-hang:0-2,peer-711:0-1)
json(LENGTH notes 1)

dp(2 doctor --simulate k80-x1 --fault forked --json)
json(GET verified OFF)
json(GET findings/0/id forked)

dp(2 doctor --simulate k80-x1 --devices 0,1 --json)
json(GET findings/0/id too-few-devices)

# The real machine, through a real child. Whatever it has, the mask leaves it no GPU.
execute_process(COMMAND "${CMAKE_COMMAND}" -E env CUDA_VISIBLE_DEVICES= "${DP}" doctor --json
                OUTPUT_VARIABLE out RESULT_VARIABLE result)
set(call "doctor without GPUs")
says(result "^2$")
json(GET simulated OFF)
json(GET findings/0/id "mask-empty|no-driver|no-hardware|driver-too-old|built-without-cuda")

# Five GPUs share each of this machine's switches.
dp(0 doctor --simulate pcie-x10 --devices 0,1,2,3,4 --json)
json(GET findings/0/id host-shared)
json(GET facts/host_rate "1[01].. GB/s for a GPU alone, (2.. to )?2.. GB/s each .* PCIe allows 15.8 GB/s")
dp(0 doctor --simulate nvswitch-x8 --devices 0,1 --soak 30ms --json)
json(GET facts/link_rate "NV12 .* GB/s")
json(GET facts/soak "[1-9][0-9][0-9]+ checked runs")
dp(1 doctor --simulate gtx1080ti-x2 --fault no-pinned)
says(out "the rates to and from the host")

# A soak leaves as much time for the links as there is without one.
dp(1 doctor --simulate k80-x4 --fault peer-hang:0-1,peer-corrupt:2-3 --timeout 1s --soak 7s --json)
json(GET facts/links "4 proved, 1 corrupt, 1 hung")
