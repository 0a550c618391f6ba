include("${CMAKE_CURRENT_LIST_DIR}/run.cmake")

dp(2 stress --simulate rtx2080ti-x4 --fault power-cut --duration 2s --journal "it's.journal")
says(err "Warning: .*reboot.*dp doctor --journal '.*it'\\\\''s.journal'")
says(out "simulated stage 2 of 4, GPUs 0,1: [0-9]+ bursts .* passed .*stage 3 of 4, .*FAILED")

dp(1 doctor --simulate rtx2080ti-x4 --fault power-cut --journal "it's.journal" --json
   --psu-watts 1600W)
json(GET findings/1/summary ".*1000 W.*1600 W")
json(GET findings/0/summary "the machine went down during stress stage 3 of 4, on GPUs 0,1,2")
json(GET findings/0/cause ".*Power spikes.*firmware.*turbo.*")
json(GET findings/0/guess ON)
json(GET findings/0/setting DP_MAX_BUSY_GPUS=2)

# Once it is mended, the old fall is only a note.
dp(0 stress --simulate rtx2080ti-x4 --duration 2s --journal "it's.journal" --json)
json(GET passed ON)
json(LENGTH stages 4)
json(LENGTH stages/3/devices 4)
json(GET stages/3/seconds "0\\.[345].*")
dp(0 doctor --simulate rtx2080ti-x4 --journal "it's.journal" --json)
json(GET findings/0/severity note)

set(launcher timeout --preserve-status --signal INT 2)
dp(130 stress --simulate k80-x16 --duration 24h --json)
json(GET error interrupted)
json(GET stages/0/devices/0 0)
