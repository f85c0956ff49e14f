"""MindSpeed, which builds C++ extensions against CANN at their first use."""
