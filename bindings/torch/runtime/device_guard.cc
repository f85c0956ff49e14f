// Devices, streams and events.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "bindings/torch/install.h"
#include "bindings/torch/runtime/buffer.h"

namespace dryrun::pytorch {
namespace {

// Streams come round-robin from a pool of this size, for each priority.
constexpr int64_t kPooledStreams = 32;

struct Event {
  c10::DeviceIndex device;
  Seconds completes_at;
};

StreamId IdOf(const c10::Stream& stream) { return StreamId{stream.id()}; }

class VirtualGuard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return GetBackend().type; }

  // The autograd engine sizes its queues by this, once.
  c10::DeviceIndex deviceCount() const noexcept override { return Simulator::kMaxDevices; }

  c10::Device getDevice() const override { return {type(), Resolve(-1)}; }
  void setDevice(c10::Device device) const override { SetCurrentDevice(Resolve(device.index())); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) SetCurrentDevice(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return MakeStream(device, static_cast<int64_t>(CurrentStream(Resolve(device.index()))));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return MakeStream(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    static std::array<std::atomic<int64_t>, 2> taken;
    const int64_t pool = high_priority ? 1 : 0;
    return MakeStream(device, 1 + pool * kPooledStreams + taken[pool]++ % kPooledStreams);
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const StreamId before = std::exchange(CurrentStream(stream.device_index()), IdOf(stream));
    return MakeStream(stream.device(), static_cast<int64_t>(before));
  }

  // Polling waits too: the host's clock moves only with its work, so a loop would never end.
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    WaitForStream(stream.device_index(), IdOf(stream));
  }
  void synchronizeDevice(const c10::DeviceIndex index) const override {
    WithDevice(index, [](Device& device) {
      Check(device.CheckHostMayWait());
      device.timeline().Synchronize();
    });
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    RecordStream(data, IdOf(stream));
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*device*/,
              const c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Event;
    WithDevice(stream.device_index(), [&](Device& device) {
      *static_cast<Event*>(*event) = {stream.device_index(),
                                      device.timeline().Record(IdOf(stream))};
    });
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    WithDevice(stream.device_index(), [&](Device& device) {
      device.timeline().StreamWait(IdOf(stream), static_cast<Event*>(event)->completes_at);
    });
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event == nullptr) return;
    const Event& recorded = *static_cast<Event*>(event);
    WithDevice(recorded.device, [&recorded](Device& device) {
      Check(device.CheckHostMayWait());
      device.timeline().HostWait(recorded.completes_at);
    });
  }
  double elapsedTime(void* start, void* end, const c10::DeviceIndex /*device*/) const override {
    GetSimulator().AddNote("Event.elapsed_time gave a rough estimate, not a measurement.");
    // Never zero, because programs divide by it.
    return std::max(
        1e3 * (static_cast<Event*>(end)->completes_at - static_cast<Event*>(start)->completes_at),
        1e-3);
  }

 private:
  c10::Stream MakeStream(c10::Device device, int64_t id) const {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(type(), Resolve(device.index())), id);
  }
};

}  // namespace

void InstallDeviceGuard() {
  c10::impl::device_guard_impl_registry[static_cast<size_t>(GetBackend().type)] = new VirtualGuard;
}

}  // namespace dryrun::pytorch
