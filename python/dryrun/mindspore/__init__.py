"""MindSpore on a virtual CANN, under the Ascend plugin of its stock wheel."""
