#include "bindings/torch/values/host_reads.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "bindings/torch/host/model_weights.h"
#include "bindings/torch/install.h"
#include "bindings/torch/values/capture.h"
#include "bindings/torch/values/compute_mode.h"
#include "bindings/torch/values/contents.h"
#include "simulator/session.h"

namespace dryrun::pytorch {
namespace {

std::string Spell(const c10::Scalar& value) {
  if (value.isBoolean()) return value.toBool() ? "True" : "False";
  if (!value.isFloatingPoint()) return c10::str(c10::IValue(value));
  const std::string text = absl::StrFormat("%g", value.toDouble());
  return text.find_first_of(".ein") == std::string::npos ? text + ".0" : text;
}

std::string Spell(const at::Tensor& values) {
  constexpr int64_t kShown = 8;
  if (values.dim() == 0) return Spell(values.item());
  if (values.numel() > kShown) return c10::str("<", values.sizes(), " values>");
  std::string text;
  for (const at::Tensor& row : values.unbind())
    absl::StrAppend(&text, text.empty() ? "" : ", ", Spell(row));
  return absl::StrCat("[", text, "]");
}

// Programs call this in tight loops, so the usual cases avoid the dispatcher.
c10::Scalar FirstElement(const at::Tensor& tensor) {
  if (const std::optional<c10::Scalar> uniform = UniformValue(tensor)) return *uniform;
  const ContentsLock lock;
  if (!IsSmall(tensor)) return Filler({}, tensor.scalar_type()).item();
  return at::native::_local_scalar_dense_cpu(HostView(tensor));
}

c10::Scalar Item(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  const c10::Scalar value = FirstElement(self);
  RecordRead(self, "item", KnowledgeOf(self) != Knowledge::kExact,
             [&value] { return Spell(value); });
  return value;
}

bool Equal(const at::Tensor& self, const at::Tensor& other) {
  TORCH_CHECK(self.device() == other.device(),
              "Expected all tensors to be on the same device, but found at least two devices, ",
              self.device(), " and ", other.device(), "!");
  if (self.sizes() != other.sizes()) return false;
  if (self.numel() == 0) return true;
  const PlainDispatch plain;
  const at::Tensor same = self.eq(other).all();
  const c10::Scalar value = FirstElement(same);
  RecordRead(self, "equal", KnowledgeOf(same) != Knowledge::kExact,
             [&value] { return Spell(value); });
  return value.toBool();
}

// Returns whether the values are exact.
bool CopyValues(const at::Tensor& to, const at::Tensor& from) {
  const ContentsLock lock;
  const std::optional<c10::Scalar> uniform = UniformValue(from);
  const bool known = uniform || IsSmall(from);
  if (known && !uniform) {
    to.copy_(HostView(from));
  } else if ((uniform && HasRoomForValues(static_cast<Bytes>(to.nbytes()))) ||
             !FillLazily(to, uniform)) {
    uniform ? to.fill_(*uniform) : to.copy_(Filler(from.sizes(), from.scalar_type()));
  }
  return known && KnowledgeOf(from) == Knowledge::kExact;
}

void CopyToHost(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  // A replay does not repeat the copy.
  const bool exact = CopyValues(to, from) && !(Computing() && Capture::Current() != nullptr);
  if (!non_blocking) WaitForStream(from.device().index(), CurrentStream(from.device().index()));
  GetSimulator().host_reads().Record({CurrentSite().stack, "copy to the host", !exact}, [&to] {
    const PlainDispatch plain;
    return Spell(to);
  });
}

}  // namespace

void RecordRead(const at::Tensor& source, absl::string_view operation, bool guessed,
                absl::FunctionRef<std::string()> value) {
  WaitForStream(source.device().index(), CurrentStream(source.device().index()));
  GetSimulator().host_reads().Record({CurrentSite().stack, operation, guessed}, value);
}

bool CopyBetweenHostAndCard(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (OnCard(to) && OnCard(from)) return false;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  TORCH_CHECK(at::is_expandable_to(from.sizes(), to.sizes()), "The size of tensor a ", to.sizes(),
              " must match the size of tensor b ", from.sizes());
  if (to.numel() == 0 || to.is_meta()) return true;
  const bool to_host = OnCard(from);
  const at::Tensor& on_card = to_host ? from : to;
  const Context context{.device = Resolve(on_card.device().index()),
                        .stream = CurrentStream(Resolve(on_card.device().index())),
                        .site = CurrentSite()};
  WithDevice(static_cast<c10::DeviceIndex>(context.device), [&](Device& device) {
    device.Copy(static_cast<Bytes>(from.nbytes()), to_host, context);
  });
  if (to_host) {
    CopyToHost(to, from, non_blocking);
    return true;
  }
  if (!non_blocking) WaitForStream(to.device().index(), CurrentStream(to.device().index()));
  const ContentsLock lock;
  if (Computing() && from.has_storage() && !HasValues(from.storage())) {
    Forget(to);
  } else {
    Store(to, from, Knowledge::kExact);
  }
  return true;
}

void InstallHostReads() {
  torch::Library& aten = Kernels("aten", GetBackend().key);
  aten.impl("_local_scalar_dense", TORCH_FN(Item));
  aten.impl("equal", TORCH_FN(Equal));
  InstallDataDependentShapes();
}

}  // namespace dryrun::pytorch
