# Fails if an object built for a newer instruction set defines code outside that set's namespace:
# the linker could give that copy to a caller on a chip that cannot run it.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS} OUTPUT_VARIABLE listing
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${listing}")
if(NOT functions)
  message(FATAL_ERROR "No functions in ${OBJECTS}")
endif()
list(FILTER functions EXCLUDE REGEX "[0-9]${ISA}|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "Shared with other instruction sets: ${functions}")
endif()
