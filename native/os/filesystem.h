// Telling a disk of this machine from a mount that another program or machine serves.
#pragma once

#include "os/file.h"

namespace tensorlift {

// False for FUSE, NFS, SMB, Lustre, 9p and their like, and where the system does not say. True for
// a file in memory. On such mounts each call can cost a round trip, so ask once for a file.
bool on_local_filesystem(const File& file);

}  // namespace tensorlift
