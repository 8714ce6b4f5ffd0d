Signature: 8a477f597d28d172789f06886806bc55
# foreread cache, format 1
# It holds only copies, and is safe to delete.
