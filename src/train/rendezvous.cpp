#include "train/rendezvous.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "model/words.h"
#include "os/clock.h"
#include "os/random.h"
#include "os/standard_slots.h"
#include "train/sites.h"
#include "train/text.h"

namespace lockstep::train {
namespace {

using namespace std::chrono_literals;
using StorePointer = c10::intrusive_ptr<c10d::Store>;
using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Addresses resolve(const std::string& host, int port, int kind) {
  const addrinfo hints{.ai_socktype = kind};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found))
    fail("cannot find the host " + in_quotes(host) + ": " + ::gai_strerror(error));
  return {found, &::freeaddrinfo};
}

std::pair<std::string, int> in_numbers(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), std::atoi(port.data())};
}

std::pair<std::string, int> own_end_of(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof(address);
  ::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return in_numbers(reinterpret_cast<sockaddr*>(&address), size);
}

bool is_loopback(const std::string& host) {
  return host.starts_with("127.") || host == "::1" || host == "localhost";
}

std::string first_interface_address() {
  ifaddrs* all = nullptr;
  if (::getifaddrs(&all) != 0) return "127.0.0.1";
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(all, &::freeifaddrs);
  for (const ifaddrs* one = all; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr != nullptr && one->ifa_addr->sa_family == AF_INET &&
        (one->ifa_flags & IFF_LOOPBACK) == 0 && !std::string_view(one->ifa_name).starts_with("docker")) {
      return in_numbers(one->ifa_addr, sizeof(sockaddr_in)).first;
    }
  }
  return "127.0.0.1";
}

// Asks the routing table: connecting a datagram socket sends nothing.
std::string own_address(const Launch& launch) {
  if (launch.is_on_one_host() || is_loopback(launch.address)) return "127.0.0.1";
  const Addresses targets = resolve(launch.address, launch.port, SOCK_DGRAM);
  for (const addrinfo* target = targets.get(); target != nullptr; target = target->ai_next) {
    const os::Descriptor probe(::socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (::connect(probe.get(), target->ai_addr, target->ai_addrlen) != 0) continue;
    // Debian resolves a host's own name to 127.0.1.1, which is not what the other hosts get for it.
    if (std::string address = own_end_of(probe.get()).first; !is_loopback(address)) return address;
  }
  return first_interface_address();
}

StorePointer open_store(const Launch& launch, std::chrono::milliseconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(launch.port);
  options.isServer = launch.rank == 0 && !launch.launcher_serves_store;
  options.waitWorkers = false;
  options.timeout = timeout;
  // Left to itself, the store would listen on every interface.
  if (options.isServer && is_loopback(launch.address))
    options.masterListenFd = ::dup(listen_on("127.0.0.1", launch.port).first.get());
  try {
    return c10::make_intrusive<c10d::TCPStore>(launch.address, options);
  } catch (const c10::Error& error) {
    fail("rank " + std::to_string(launch.rank) + " cannot " + (options.isServer ? "listen" : "reach rank 0") +
         " at " + launch.address + ":" + std::to_string(launch.port) + ": " + error.what_without_backtrace());
  }
}

// torchrun keeps its store through restarts, and hosts count those differently. So each rank asks for this
// attempt's name under a random word of its own, which no stale answer can match.
std::string ask_for_name(c10d::Store& store, int rank) {
  const std::string question = os::random_hex(8);
  store.set("question/" + std::to_string(rank), question);
  std::string name = store.get_to_str("answer/" + question);
  store.set(name + "/here/" + std::to_string(rank), "1");
  if (const std::string outcome = store.get_to_str(name + "/outcome"); outcome != "met") fail(outcome);
  return name;
}

std::string give_out_name(c10d::Store& store, int size, std::chrono::milliseconds timeout) {
  std::string name = os::random_hex(8);
  Ranks absent(static_cast<std::size_t>(size) - 1);
  std::iota(absent.begin(), absent.end(), 1);
  const Duration start = os::now();
  bool has_warned = false;
  for (Duration pause = 1ms;; pause = std::min<Duration>(2 * pause, 20ms)) {
    std::erase_if(absent, [&](int rank) {
      const std::string number = std::to_string(rank);
      if (store.check({name + "/here/" + number})) return true;
      if (store.check({"question/" + number}))
        store.set("answer/" + store.get_to_str("question/" + number), name);
      return false;
    });
    if (absent.empty()) break;
    // A little early, so that the others learn why before their own waits end.
    if (os::now() - start > timeout * 9 / 10) {
      const std::string outcome = name_ranks(absent) + " of " + std::to_string(size) +
                                  " did not start within " + name_duration(timeout);
      store.set(name + "/outcome", outcome);
      fail(outcome);
    }
    if (os::now() - start > 60s && !std::exchange(has_warned, true))
      say("warning: still waiting for " + name_ranks(absent) + " to start");
    std::this_thread::sleep_for(pause);
  }
  store.set(name + "/outcome", "met");
  return name;
}

}  // namespace

std::pair<os::Descriptor, int> listen_on(const std::string& address, int port) {
  const Addresses found = resolve(address, port, SOCK_STREAM);
  os::Descriptor socket(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  if (::bind(socket.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    fail("cannot listen on " + address + ":" + std::to_string(port) + ": " + std::strerror(errno) +
         ". Choose another MASTER_PORT");
  }
  const int chosen = own_end_of(socket.get()).second;
  return {std::move(socket), chosen};
}

Meeting meet(const Launch& launch, std::chrono::milliseconds timeout) {
  // For good, as the store and Gloo open sockets at any time.
  [[maybe_unused]] static const auto* const kSlots = new os::StandardSlots;
  if (launch.size == 1) return {c10::make_intrusive<c10d::HashStore>(), os::random_hex(8), "127.0.0.1"};
  // Kept, so that a peer's next Accelerator cannot reach a server that is about to close.
  static const auto* const kStore = new StorePointer(open_store(launch, timeout));
  (*kStore)->setTimeout(timeout);
  c10d::PrefixStore lobby("lockstep/accelerator", *kStore);
  const std::string name =
      launch.rank == 0 ? give_out_name(lobby, launch.size, timeout) : ask_for_name(lobby, launch.rank);
  return {c10::make_intrusive<c10d::PrefixStore>("lockstep/" + name, *kStore), name, own_address(launch)};
}

}  // namespace lockstep::train
