"""The features that ship with the core. They are built on the kernel, which never imports them."""
