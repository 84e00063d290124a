@echo off
rem Double-click to open Fitroom. It takes the same arguments as ./run.
setlocal
set "python=py -3"
%python% -c "import sys; sys.exit(sys.version_info < (3, 11))" >nul 2>&1 && goto found
set "python=python"
%python% -c "import sys; sys.exit(sys.version_info < (3, 11))" >nul 2>&1 && goto found
echo Fitroom needs Python 3.11 or later, and found none. Get it from https://www.python.org. 1>&2
set status=1
goto done

:found
%python% "%~dp0bootstrap" %*
set status=%errorlevel%

:done
rem After a double click, keep the console open so that a failure can be read.
if not "%status%"=="0" if "%~1"=="" pause
exit /b %status%
