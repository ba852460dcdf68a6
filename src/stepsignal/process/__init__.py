"""What belongs to the whole process: its signals, its exit, its rank and the code that it runs.

To follow a signal, start with shutdown.py, which decides when the signal takes effect. It uses
these files:

- guard.py has what stands for a tracker there, and request.py the signals that are held back.
- handlers.py replaces one signal's handler, and can pass the signal on to the replaced one.
- listener.py hears signals, both in the main thread and in a thread of its own.
- wakeup.py shares with asyncio the descriptor to which Python writes signal numbers.
- interrupts.py keeps a Ctrl-C from cutting off the delivery of rows.
- output.py keeps ``print`` working when the signal has killed the reader of our output.
- workers.py keeps a data loader's workers from spoiling the save.
"""
