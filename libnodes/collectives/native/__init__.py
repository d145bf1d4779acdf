"""The C++ that moves data between ranks."""
