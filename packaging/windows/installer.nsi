; Installs for the current user, so it needs no administrator. build.py defines VERSION, APP (the
; frozen folder), ICON and TARGET. Chats, settings, engines and models are never touched.
Target amd64-unicode
ManifestDPIAware true
RequestExecutionLevel user
SetCompressor /SOLID lzma
Name "Fitroom"
OutFile "${TARGET}"
; The folder is fixed, because an update and the uninstaller delete what is in it.
InstallDir "$LOCALAPPDATA\Programs\Fitroom"

!include LogicLib.nsh
!include MUI2.nsh
!define ENTRY "Software\Microsoft\Windows\CurrentVersion\Uninstall\Fitroom"
!define RUN "Software\Microsoft\Windows\CurrentVersion\Run"
!define APPROVED "Software\Microsoft\Windows\CurrentVersion\Explorer\StartupApproved\Run"
!define MUI_ICON "${ICON}"
!define MUI_UNICON "${ICON}"
!define MUI_COMPONENTSPAGE_NODESC
!define MUI_FINISHPAGE_RUN "$INSTDIR\fitroomw.exe"
!insertmacro MUI_PAGE_COMPONENTS
!insertmacro MUI_PAGE_INSTFILES
!insertmacro MUI_PAGE_FINISH
!insertmacro MUI_UNPAGE_CONFIRM
!insertmacro MUI_UNPAGE_INSTFILES
!insertmacro MUI_LANGUAGE English

; A program that is running cannot be opened for writing. The service ends a little after the
; window does, so the user is asked only after ten seconds.
!macro WaitUntilClosed PROGRAM
  StrCpy $1 0
  ${DoWhile} ${FileExists} "$INSTDIR\${PROGRAM}"
    ClearErrors
    FileOpen $0 "$INSTDIR\${PROGRAM}" a
    ${IfNot} ${Errors}
      FileClose $0
      ${Break}
    ${EndIf}
    IntOp $1 $1 + 1
    ${If} $1 <= 40
      Sleep 250
      ${Continue}
    ${EndIf}
    MessageBox MB_RETRYCANCEL "Fitroom is running. Close its window. If it serves in the \
      background, choose Stop from its icon in the tray. Then press Retry." /SD IDCANCEL IDRETRY +2
    Abort
    StrCpy $1 0
  ${Loop}
!macroend

!macro RemoveApp
  !insertmacro WaitUntilClosed fitroom.exe
  !insertmacro WaitUntilClosed fitroomw.exe
  RMDir /r "$INSTDIR\_internal"
  Delete "$INSTDIR\fitroom.exe"
  Delete "$INSTDIR\fitroomw.exe"
  Delete "$INSTDIR\THIRD-PARTY-NOTICES.txt"
!macroend

; Not in NSIS itself, whose strings would cut a long PATH short.
!macro ChangePath ACTION
  nsExec::ExecToLog '"$SYSDIR\WindowsPowerShell\v1.0\powershell.exe" -NoProfile -NonInteractive \
    -ExecutionPolicy Bypass -File "$INSTDIR\path.ps1" ${ACTION}'
  Pop $0
  SendMessage ${HWND_BROADCAST} ${WM_SETTINGCHANGE} 0 "STR:Environment" /TIMEOUT=2000
!macroend

; Each data folder can have an entry that starts Fitroom at login; client/login.py names them.
; An entry that starts another copy of Fitroom, such as a clone, is left alone.
!macro RemoveLoginEntries
  StrLen $4 '"$INSTDIR\'
  StrCpy $0 0
  ${Do}
    ClearErrors
    EnumRegValue $1 HKCU "${RUN}" $0
    ${If} ${Errors}
      ${Break}
    ${EndIf}
    StrCpy $2 $1 8
    ReadRegStr $3 HKCU "${RUN}" $1
    StrCpy $3 $3 $4
    ${If} $2 == "fitroom-"
    ${AndIf} $3 == '"$INSTDIR\'
      DeleteRegValue HKCU "${APPROVED}" $1
      ClearErrors
      DeleteRegValue HKCU "${RUN}" $1
      ${IfNot} ${Errors}
        ; The next value has moved up to this index.
        ${Continue}
      ${EndIf}
    ${EndIf}
    IntOp $0 $0 + 1
  ${Loop}
!macroend

Section "Fitroom"
  SectionIn RO
  !insertmacro RemoveApp
  SetOutPath "$INSTDIR"
  File /r "${APP}\*"
  File path.ps1
  WriteUninstaller "$INSTDIR\uninstall.exe"
  CreateShortcut "$SMPROGRAMS\Fitroom.lnk" "$INSTDIR\fitroomw.exe"
  WriteRegStr HKCU "${ENTRY}" DisplayName "Fitroom"
  WriteRegStr HKCU "${ENTRY}" DisplayVersion "${VERSION}"
  WriteRegStr HKCU "${ENTRY}" DisplayIcon "$INSTDIR\fitroomw.exe"
  WriteRegStr HKCU "${ENTRY}" InstallLocation "$INSTDIR"
  WriteRegStr HKCU "${ENTRY}" UninstallString '"$INSTDIR\uninstall.exe"'
  WriteRegStr HKCU "${ENTRY}" QuietUninstallString '"$INSTDIR\uninstall.exe" /S'
  WriteRegDWORD HKCU "${ENTRY}" NoModify 1
  WriteRegDWORD HKCU "${ENTRY}" NoRepair 1
SectionEnd

Section "The fitroom command, for terminals"
  !insertmacro ChangePath add
SectionEnd

Section /o "Desktop shortcut"
  CreateShortcut "$DESKTOP\Fitroom.lnk" "$INSTDIR\fitroomw.exe"
SectionEnd

Section Uninstall
  !insertmacro RemoveApp
  !insertmacro RemoveLoginEntries
  !insertmacro ChangePath remove
  Delete "$INSTDIR\path.ps1"
  Delete "$INSTDIR\uninstall.exe"
  RMDir "$INSTDIR"
  Delete "$SMPROGRAMS\Fitroom.lnk"
  Delete "$DESKTOP\Fitroom.lnk"
  DeleteRegKey HKCU "${ENTRY}"
SectionEnd
