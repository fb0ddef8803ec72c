// GNU OpenMP keeps a team for each thread that starts one. After fork(), the thread that survives
// waits forever for the team that it had, whichever library used it. A new thread gets a new team.
#pragma once

#include <functional>

namespace deltarule::detail::cpu {

// Whether this thread came through a fork(), before or after the library was loaded.
bool may_have_lost_its_team();

// Runs `work` on a thread that was started in this process, and waits for it. Only for the thread
// that came through the fork().
void run_on_new_thread(const std::function<void()>& work);

}  // namespace deltarule::detail::cpu
