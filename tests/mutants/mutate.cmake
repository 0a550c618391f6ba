# Copies the protocol's headers from FROM to TO, with every mutant in them behind a switch. So one
# compilation serves all.

file(GLOB headers RELATIVE "${FROM}" "${FROM}/*.hpp")
foreach(header IN LISTS headers)
  file(READ "${FROM}/${header}" text_of_${header})
endforeach()

# Where `header` has `before`, `code` and `after` in a row, the mutant has `mutation` for `code`.
function(mutate name header before code after mutation)
  string(FIND "${text_of_${header}}" "${before}${code}${after}" place)
  if(place EQUAL -1)
    message(FATAL_ERROR "Mutant ${name} needs '${before}${code}${after}' in ${header}")
  endif()
  string(REPLACE "${before}${code}${after}"
    "${before}(DP_IS_MUTANT(\"${name}\") ? ${mutation} : ${code})${after}"
    text "${text_of_${header}}")
  set(text_of_${header} "${text}" PARENT_SCOPE)
endfunction()

function(drop_fence name header fence after)
  mutate(${name} ${header} "" "block_.${fence}()" "${after}" "void()")
  set(text_of_${header} "${text_of_${header}}" PARENT_SCOPE)
endfunction()

drop_fence(send_fence piece_route.hpp release ";  // The pieces must be there")
drop_fence(resend_fence piece_route.hpp release ";  // As for the first attempt")
drop_fence(receive_fence piece_route.hpp acquire ";  // The piece must not be read")
drop_fence(error_fence channel.hpp release ";\n      block_.store(&status().cause")
mutate(one_piece_slot memory.hpp "sequence % " "slots" ") * piece" "1")
mutate(one_signal_slot memory.hpp "sequence % " "slots" ");\n" "1")
mutate(piece_vote piece_route.hpp "if (" "!unsettled_" ") return true;" "true")
mutate(nccl_end_vote nccl_guard.hpp "if (" "!vote(!nccl_has_failed(), shared.state.input_sum, passed)" ")"
  "(std::exchange(passed, !nccl_has_failed()), false)")
mutate(nccl_check_vote nccl_guard.hpp "if (" "!vote(intact, sum, passed)" ")"
  "(std::exchange(passed, intact), false)")
mutate(copy_barrier copy_route.hpp "if (" "channel_.number() != 0" ") return true;"
  "channel_.number() != 0 || step != 0")
mutate(stale_copies copy_route.hpp " + " "hash64(channel_.steps(), place)" ";" "0 * place")

foreach(header IN LISTS headers)
  file(WRITE "${TO}/${header}" "#include <utility>\n#include \"mutants/chosen.hpp\"\n${text_of_${header}}")
endforeach()
