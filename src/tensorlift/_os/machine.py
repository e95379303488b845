"""What machine this is, and how many of its CPUs and bytes this process may really use."""

from tensorlift._os.system import binding, machine

usable_cpus = machine.usable_cpus
available_memory = machine.available_memory
total_memory = machine.total_memory
cpu_model = machine.cpu_model
nvidia_driver_version = machine.nvidia_driver_version
kernel_id = machine.kernel_id
boot_id = machine.boot_id  # Changes when the machine restarts. Empty where nothing does.

CAN_RESTRICT_CPUS = binding.CAN_RESTRICT
restrict_to_cpus = binding.restrict_to_cpus
cpus_beyond_binding = binding.cpus_beyond_binding
undo_binding = binding.undo_binding
