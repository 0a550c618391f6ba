// The GPT example. Its processes are forked, which autograd allows only before a first backward
// pass, so the cases that have them run apart from the rest.

#include <arpa/inet.h>
#include <sys/socket.h>

#include <csignal>
#include <sstream>

#include "../../examples/torch/gpt_text.hpp"
#include "../../examples/torch/gpt_train.hpp"
#include "processes/job.hpp"
#include "support/temporary_file.hpp"
#include "torch_ranks.hpp"

namespace dp::test {
namespace {

gpt::Settings tiny_gpt(bool shard) {
  gpt::Settings settings{6, 12, 8, 16, 1, "", 2, {}};
  settings.replica.bucket_bytes = 8 << 10;
  settings.replica.shard = shard;
  return settings;
}

std::string squares_text() {
  std::string text;
  for (int i = 0; i < 40; ++i) text += std::to_string(i * i) + " is a square. ";
  return text;
}

bool same_losses(const std::vector<double>& a, const std::vector<double>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](double x, double y) { return std::abs(x - y) < 1e-4; });
}

TEST_CASE("The GPT example has one device's losses on four threads", "[gpt]") {
  const auto losses_on = [](int ranks, const gpt::Settings& settings) {
    std::vector<double> losses;
    on_ranks(TorchRig(ranks), [&](const Communicator& comm, c10::Device device) {
      gpt::train(comm, device, squares_text(), settings, [&](auto& own, auto, double loss) {
        if (own.rank() == 0) losses.push_back(loss);
      });
    });
    return losses;
  };
  const std::vector<double> alone = losses_on(1, tiny_gpt(false));
  CHECK(alone.at(5) < alone.at(0) - 0.05);
  CHECK(same_losses(losses_on(4, tiny_gpt(true)), alone));
}

TEST_CASE("The GPT example reads a text however it was saved", "[gpt][unit]") {
  const auto text_of = [](const std::string& bytes) {
    return gpt::read_text(TemporaryFile(bytes).path());
  };
  CHECK(text_of("\xef\xbb\xbfone\r\ntwo\rthree\n\r") == "one\ntwo\nthree\n\n");
  CHECK_THROWS_WITH(text_of(std::string("\xff\xfeo\0", 4)), ContainsSubstring("UTF-16"));
  CHECK_THROWS_WITH(gpt::read_text("/"), ContainsSubstring("folder"));
  CHECK_THROWS_WITH(gpt::read_text(TemporaryFile().path()), ContainsSubstring("No such file"));
}

int free_port() {
  const int listener = ::socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t size = sizeof address;
  REQUIRE(::bind(listener, reinterpret_cast<sockaddr*>(&address), size) == 0);
  REQUIRE(::getsockname(listener, reinterpret_cast<sockaddr*>(&address), &size) == 0);
  ::close(listener);
  return ntohs(address.sin_port);
}

/// Starts the processes as torchrun does, and gives the losses that the last of them saw. With a
/// `victim`, that one is killed after the third step.
std::vector<double> losses_of_job(const JobSetup& setup, const gpt::Settings& settings,
                                  std::optional<int> victim = std::nullopt) {
  const std::string port = std::to_string(free_port());
  Job job(setup, [&](const RankProcess& self) {
    ::setenv("RANK", std::to_string(self.rank).c_str(), 1);
    ::setenv("WORLD_SIZE", std::to_string(self.size).c_str(), 1);
    ::setenv("MASTER_ADDR", "127.0.0.1", 1);
    ::setenv("MASTER_PORT", port.c_str(), 1);
    at::set_num_threads(1);
    simulate_accelerator(self.machine);
    const Communicator comm = from_torchrun(std::nullopt, self.options);
    const c10::Device device(c10::DeviceType::PrivateUse1,
                             static_cast<c10::DeviceIndex>(comm.device().ordinal()));
    gpt::train(comm, device, squares_text(), settings,
               [&](const Communicator& own, std::uint64_t steps, double loss) {
                 self.say("step " + std::to_string(steps) + " " + std::to_string(loss));
                 if (steps == 3 && self.rank == victim) self.await_release();
                 if (steps == settings.steps)
                   self.expect(own.size() == self.size - (victim ? 1 : 0));
               });
  });
  if (victim) {
    for (int rank = 0; rank < setup.size; ++rank) job.await(rank, "step 3");
    job.signal(*victim, SIGKILL);
  }
  job.finish();
  std::vector<double> losses(settings.steps);
  std::istringstream lines(job.lines(setup.size - 1));
  std::size_t step = 0;
  for (std::string word; lines >> word;) {
    if (word == "step" && lines >> step) lines >> losses.at(step - 1);
  }
  return losses;
}

TEST_CASE("The GPT example spans machines, and outlives a process", "[.][forks]") {
  JobSetup setup;
  setup.size = 1;
  const std::vector<double> alone = losses_of_job(setup, tiny_gpt(false));
  CHECK(alone.at(5) > 0);
  setup.size = 4;
  CHECK(same_losses(losses_of_job(setup, tiny_gpt(false), 0), alone));
  const TemporaryFile checkpoint;
  gpt::Settings sharded = tiny_gpt(true);
  sharded.checkpoint = checkpoint.path();
  CHECK(same_losses(losses_of_job(setup, sharded, 1), alone));
  setup.machines = "aabb";
  CHECK(same_losses(losses_of_job(setup, tiny_gpt(true)), alone));
}

}  // namespace
}  // namespace dp::test
