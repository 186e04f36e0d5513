// A switch that delays packets, for hosts.sh. It stands in for netem, which not every kernel has.
// usage: delay_line HOSTS ROUND_TRIP_MS
// Makes the tun devices line0, line1, ..., and passes each IPv4 packet for x.x.x.N to line(N-1) after half the round trip.
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

using Clock = std::chrono::steady_clock;
using std::chrono::nanoseconds;

// An IPv4 header has at least 20 bytes, and those end with the destination's address.
constexpr long HEADER_BYTES = 20;

struct Packet {
  Clock::time_point due;
  size_t host;
  std::vector<unsigned char> bytes;
};

[[noreturn]] static void fail(const char* what) {
  std::perror(what);
  std::exit(1);
}

static int open_line(int host) {
  ifreq request{};
  request.ifr_flags = IFF_TUN | IFF_NO_PI;
  std::snprintf(request.ifr_name, IFNAMSIZ, "line%d", host);
  int line = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (line < 0 || ioctl(line, TUNSETIFF, &request) < 0) fail("delay_line: /dev/net/tun");
  return line;
}

// Sleeps until a line has a packet, or the oldest packet in flight is due.
static void wait_for_work(std::vector<pollfd>& lines, const std::deque<Packet>& in_flight) {
  timespec limit{};
  if (!in_flight.empty()) {
    const auto left = std::max<nanoseconds>(in_flight.front().due - Clock::now(), nanoseconds(0)).count();
    limit = {left / 1'000'000'000, left % 1'000'000'000};
  }
  if (ppoll(lines.data(), lines.size(), in_flight.empty() ? nullptr : &limit, nullptr) < 0 && errno != EINTR)
    fail("delay_line: ppoll");
}

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: delay_line HOSTS ROUND_TRIP_MS\n", stderr);
    return 2;
  }
  const nanoseconds delay(std::llround(std::atof(argv[2]) / 2 * 1e6));
  std::vector<pollfd> lines;
  for (int host = 0; host < std::atoi(argv[1]); host++) lines.push_back({open_line(host), POLLIN, 0});

  // All packets have the same delay, so they are due in the order of their arrival.
  std::deque<Packet> in_flight;
  static unsigned char buffer[65536];
  while (true) {
    wait_for_work(lines, in_flight);
    for (const pollfd& line : lines) {
      if (!line.revents) continue;
      for (long size; (size = read(line.fd, buffer, sizeof buffer)) >= 0;) {
        const bool is_ipv4 = size >= HEADER_BYTES && buffer[0] >> 4 == 4;
        const size_t host = buffer[HEADER_BYTES - 1] - 1;
        if (is_ipv4 && host < lines.size()) in_flight.push_back({Clock::now() + delay, host, {buffer, buffer + size}});
      }
      if (errno != EAGAIN) fail("delay_line: read");
    }
    for (; !in_flight.empty() && in_flight.front().due <= Clock::now(); in_flight.pop_front()) {
      const Packet& packet = in_flight.front();
      if (write(lines[packet.host].fd, packet.bytes.data(), packet.bytes.size()) < 0)
        std::perror("delay_line: a packet was dropped");
    }
  }
}
