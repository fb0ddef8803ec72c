add_executable(deltarule_fuzzer fuzzer.cpp ../cpp/random/call.cpp ../cpp/random/tensors.cpp)
target_link_libraries(deltarule_fuzzer PRIVATE deltarule_settings deltarule::static)
target_link_options(deltarule_fuzzer PRIVATE -fsanitize=fuzzer)
add_test(NAME Fuzz.EntryPoints
         COMMAND deltarule_fuzzer -seed=1 -runs=10000 -len_control=0 -max_len=256)
