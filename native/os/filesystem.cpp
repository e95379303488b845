// Telling a disk of this machine from a mount that another program or machine serves.
#include "os/filesystem.h"

#include <sys/vfs.h>

#include <algorithm>
#include <cstdint>
#include <iterator>

namespace tensorlift {
namespace {

// The kernel's headers name only some of these, since many of the drivers live outside it.
constexpr std::uint32_t served_from_elsewhere[] = {
    0x65735546,  // FUSE: bucket mounts, sshfs, virtiofs, GlusterFS, JuiceFS
    0x00006969,  // NFS
    0x0000517b,  // SMB
    0xff534d42,  // CIFS
    0xfe534d42,  // SMB2
    0x0bd00bd0,  // Lustre
    0x01021997,  // 9p: WSL's drives, gVisor
    0x00c36400,  // Ceph
    0x47504653,  // GPFS
    0x19830326,  // BeeGFS
    0x18031977,  // Weka
    0xaad7aaea,  // PanFS
    0x20030528,  // OrangeFS
    0x5346414f,  // OpenAFS
    0x6b414653,  // kAFS
    0x73757245,  // Coda
    0x01161970,  // GFS2
    0x7461636f,  // OCFS2
    0x786f4256,  // VirtualBox's shared folders
    0xbacbacbc,  // VMware's
    0x7c7c6673,  // Parallels'
};

}  // namespace

bool on_local_filesystem(const File& file) {
    if (file.descriptor() < 0) return true;
    struct statfs status{};
    if (fstatfs(file.descriptor(), &status) != 0) return false;
    auto end = std::end(served_from_elsewhere);
    auto type = static_cast<std::uint32_t>(status.f_type);
    return std::find(std::begin(served_from_elsewhere), end, type) == end;
}

}  // namespace tensorlift
