// XLA:CPU makes its threads treat denormal numbers as zero. Each program undoes that as it starts.
#pragma once

namespace xlaplugin {

// From now on, programs treat denormals as the calling thread does. Call it for each new client.
void follow_denormal_mode();

// Whether the threads of XLA's pool have that mode. The next run gives it to them, as it starts.
bool has_denormal_mode();

}  // namespace xlaplugin
