"""Local kernels without Linux's own calls: those on Windows and macOS. They are stock ipykernels."""
