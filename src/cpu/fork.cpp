#include "cpu/fork.hpp"

#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdint>
#include <fstream>
#include <memory>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>

namespace deltarule::detail::cpu {
namespace {

// It stays until the process exits, so that its team does too.
class Deputy {
 public:
  Deputy() = default;
  Deputy(const Deputy&) = delete;
  Deputy& operator=(const Deputy&) = delete;

  // New threads take over the handles of those that the fork lost, and PyTorch joins those at exit.
  ~Deputy() {
    {
      const std::scoped_lock lock(mutex_);
      stops_ = true;
    }
    changed_.notify_all();
    thread_.join();
  }

  void run(const std::function<void()>& work) {
    std::unique_lock lock(mutex_);
    work_ = &work;
    changed_.notify_one();
    changed_.wait(lock, [&] { return work_ == nullptr; });
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return work_ != nullptr || stops_; });
      if (stops_) {
        return;
      }
      (*work_)();
      work_ = nullptr;
      changed_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* work_ = nullptr;
  bool stops_ = false;
  std::thread thread_{[this] { serve(); }};
};

// The ninth field of /proc/self/stat holds the kernel's flags; see proc_pid_stat(5).
bool forked_without_exec() {
  constexpr uint64_t kForkNoExec = 0x40;  // PF_FORKNOEXEC
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) {
    fields >> skipped;
  }
  uint64_t flags = 0;
  fields >> flags;
  return (flags & kForkNoExec) != 0;
}

struct Process {
  bool forked = forked_without_exec();
  std::unique_ptr<Deputy> deputy;
};

Process& process() {
  static Process state;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    state.forked = true;
    // NOLINTNEXTLINE(bugprone-unused-return-value): its thread is gone, and cannot be joined
    state.deputy.release();
  });
  return state;
}

}  // namespace

bool may_have_lost_its_team() { return process().forked && gettid() == getpid(); }

void run_on_new_thread(const std::function<void()>& work) {
  std::unique_ptr<Deputy>& deputy = process().deputy;
  if (deputy == nullptr) {
    deputy = std::make_unique<Deputy>();
  }
  deputy->run(work);
}

}  // namespace deltarule::detail::cpu
